# Works on a study for up to six hours each night, in one pod that listens only on loopback. Once
# the study is finished, a run only opens it. The secret and config map are those of daskjob.yaml.
apiVersion: batch/v1
kind: CronJob
metadata: { name: gsadist-nightly }
spec:
  schedule: "0 22 * * *"
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      podFailurePolicy:
        # Bad input and a spent budget are not cured by trying again at once.
        rules: [{ action: FailJob, onExitCodes: { operator: In, values: [2, 3] } }]
      template:
        spec:
          restartPolicy: Never
          containers:
            - name: gsadist
              image: gsadist
              args: [gsadist, run, /study/study.toml, --store, "s3://my-bucket/study.zarr",
                     --max-seconds, "21600", --workers, "16", --log-format, json]
              envFrom: [{ secretRef: { name: gsadist-s3 } }]
              volumeMounts: [{ name: study, mountPath: /study }]
              resources: { requests: { cpu: "16", memory: 8Gi } }
          volumes: [{ name: study, configMap: { name: gsadist-study } }]
