# Template for launch/kubernetes.sh. Each process is given its index, so none queries the cluster API.
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: $name
spec:
  # When a pod is lost, all restart and the run resumes. Exit status 1 or 2 fails the job.
  failurePolicy:
    maxRestarts: 10
    rules:
      - name: mistake
        action: FailJobSet
        onJobFailureReasons: [PodFailurePolicy]
  network:
    enableDNSHostnames: true
    publishNotReadyAddresses: true
  replicatedJobs:
    - name: hosts
      replicas: 1
      template:
        spec:
          completionMode: Indexed
          completions: $hosts
          parallelism: $hosts
          backoffLimit: 0
          podFailurePolicy:
            rules:
              - action: FailJob
                onExitCodes:
                  containerName: spot
                  operator: In
                  values: [1, 2]
          template:
            spec:
              restartPolicy: Never
              # As PID 1, the command would ignore a SIGTERM until its handler is installed.
              shareProcessNamespace: true
              serviceAccountName: $account
              terminationGracePeriodSeconds: 120
              containers:
                - name: spot
                  image: $image
                  command: $command
                  env:
                    - name: JAX_COORDINATOR_ADDRESS
                      value: $coordinator
                    - name: SPOT_NUM_PROCESSES
                      value: $hosts_text
                    - name: SPOT_PROCESS_ID
                      valueFrom:
                        fieldRef:
                          fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
                    $forwarded_env
                  resources:
                    limits:
                      nvidia.com/gpu: $gpus
                  volumeMounts:
                    - name: shared-memory
                      mountPath: /dev/shm
              volumes:
                # NCCL needs more shared memory than a container's default.
                - name: shared-memory
                  emptyDir:
                    medium: Memory
