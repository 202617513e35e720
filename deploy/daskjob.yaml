# One study on a cluster that lives as long as it does. Needs the dask-kubernetes operator, your
# image in place of `gsadist`, a secret and a config map:
#   kubectl create secret generic gsadist-s3 --from-literal AWS_ACCESS_KEY_ID=... --from-literal AWS_SECRET_ACCESS_KEY=...
#   kubectl create configmap gsadist-study --from-file study.toml
# The policy closes the network: only this job's pods and the operator reach the scheduler. It
# needs a network plugin that enforces policies.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: { name: gsadist-closed }
spec:
  podSelector: { matchLabels: { dask.org/cluster-name: gsadist } }
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: { matchLabels: { dask.org/cluster-name: gsadist } }
        - namespaceSelector: { matchLabels: { kubernetes.io/metadata.name: dask-operator } }
---
apiVersion: kubernetes.dask.org/v1
kind: DaskJob
metadata: { name: gsadist }
spec:
  job:
    spec:
      restartPolicy: OnFailure
      containers:
        - name: job
          image: gsadist
          # The operator sets DASK_SCHEDULER_ADDRESS, which gsadist follows.
          args: [gsadist, run, /study/study.toml, --store, "s3://my-bucket/study.zarr", --log-format, json]
          envFrom: [{ secretRef: { name: gsadist-s3 } }]
          volumeMounts: [{ name: study, mountPath: /study }]
      volumes: [{ name: study, configMap: { name: gsadist-study } }]
  cluster:
    spec:
      worker:
        replicas: 10
        spec:
          containers:
            - name: worker
              image: gsadist
              args: [dask, worker, --name, $(DASK_WORKER_NAME), --nthreads, "8", --no-dashboard]
              envFrom: [{ secretRef: { name: gsadist-s3 } }]
              resources: { requests: { cpu: "8", memory: 4Gi } }
      scheduler:
        spec:
          containers:
            - name: scheduler
              image: gsadist
              args: [dask, scheduler]
              ports:
                - { name: tcp-comm, containerPort: 8786, protocol: TCP }
                - { name: http-dashboard, containerPort: 8787, protocol: TCP }
        service:
          type: ClusterIP
          selector: { dask.org/cluster-name: gsadist, dask.org/component: scheduler }
          ports:
            - { name: tcp-comm, port: 8786, targetPort: tcp-comm, protocol: TCP }
            - { name: http-dashboard, port: 8787, targetPort: http-dashboard, protocol: TCP }
