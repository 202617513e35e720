# docker compose -f deploy/compose.yaml run --rm gsadist
# The network is closed and no port is published, since a scheduler runs whatever reaches it.
x-common: &common
  image: gsadist
  build: { context: .., dockerfile: deploy/Dockerfile }
  networks: [closed]
  volumes: ["data:/data"]

services:
  scheduler:
    <<: *common
    command: dask scheduler --host scheduler --dashboard-address 127.0.0.1:8787
  worker:
    <<: *common
    command: dask worker tcp://scheduler:8786 --nthreads 4 --dashboard-address 127.0.0.1:0
    depends_on: [scheduler]
    deploy: { replicas: 2 }
    restart: on-failure
  gsadist:
    <<: *common
    command: gsadist run acetaminophen --store /data/apap.zarr --scheduler tcp://scheduler:8786
    depends_on: [worker]

networks:
  closed: { internal: true }
volumes:
  data: {}
