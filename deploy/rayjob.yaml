# examples/multi_node.yaml on two nodes of eight GPUs. Needs Kubernetes 1.30, KubeRay 1.6, the
# image of deploy/Dockerfile in your registry, and a ReadWriteMany claim named cohort-shared.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: cohort
spec:
  jobId: cohort
  entrypoint: cohort train /opt/cohort/examples/multi_node.yaml output_dir=/shared/runs/first
  backoffLimit: 3 # A new cluster goes on from the last checkpoint.
  shutdownAfterJobFinishes: true
  runtimeEnvYAML: |
    env_vars:
      RAY_JOB_STOP_WAIT_TIME_S: "600"
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions:
      mode: token
    headGroupSpec:
      serviceType: ClusterIP
      rayStartParams:
        num-cpus: "0" # The driver runs here, and no actor.
      template:
        spec:
          terminationGracePeriodSeconds: 660
          securityContext: &non-root
            runAsNonRoot: true
            runAsUser: 1000
            fsGroup: 1000
            # For the user namespaces of the sandbox. Remove both if no model's code is to run.
            seccompProfile: {type: Unconfined}
            appArmorProfile: {type: Unconfined}
          containers:
            - name: head
              image: &image cohort:0.1.0
              env: &env
                - name: HF_HOME
                  value: /shared/huggingface
                - name: HF_TOKEN
                  valueFrom:
                    secretKeyRef: {name: huggingface, key: token, optional: true}
              resources:
                limits: {cpu: 4, memory: 32Gi}
              volumeMounts: &mounts
                - {name: shared, mountPath: /shared}
                - {name: shm, mountPath: /dev/shm}
              lifecycle:
                preStop:
                  exec:
                    # Kubernetes signals Ray, not the job. This has the job save first.
                    command: [ray, job, stop, --address, "http://127.0.0.1:8265", cohort]
          volumes:
            - &shared
              name: shared
              persistentVolumeClaim: {claimName: cohort-shared}
            - name: shm
              emptyDir: {medium: Memory, sizeLimit: 8Gi}
    workerGroupSpecs:
      - groupName: gpus
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            terminationGracePeriodSeconds: 660
            securityContext: *non-root
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: worker
                image: *image
                env: *env
                resources:
                  limits: {cpu: 64, memory: 512Gi, nvidia.com/gpu: 8}
                volumeMounts: *mounts
                lifecycle:
                  preStop:
                    exec:
                      # The learners must outlive the head's save.
                      command: [sleep, "600"]
            volumes:
              - *shared
              - name: shm # for the object store, NCCL and tensor parallelism
                emptyDir: {medium: Memory, sizeLimit: 64Gi}
