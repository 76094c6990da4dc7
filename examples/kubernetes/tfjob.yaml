# A chief, a worker and a parameter server under Kubeflow's training operator, which sets TF_CONFIG in each pod.
# It needs an image with Paceline and train.py, the Secret `paceline` and the claim `runs`: see docs/clusters.md.
apiVersion: kubeflow.org/v1
kind: TFJob
metadata:
  name: train
spec:
  runPolicy:
    backoffLimit: 10
  tfReplicaSpecs:
    Chief:
      replicas: 1
      restartPolicy: OnFailure
      template: &pod
        spec:
          terminationGracePeriodSeconds: 90 # time for the checkpoint that SIGTERM asks for
          containers:
            - name: tensorflow # the operator looks for this container, and for this port's name
              image: registry.example.com/train:1
              command: [python, train.py, --directory, /runs/train]
              ports:
                - name: tfjob-port
                  containerPort: 2222
              env:
                - name: PACELINE_SECRET
                  valueFrom:
                    secretKeyRef: { name: paceline, key: secret }
                - name: TMPDIR # the coordinator's log is here, and must outlive the container
                  value: /scratch
              resources:
                limits: { cpu: "4", memory: 8Gi }
              volumeMounts:
                - { name: scratch, mountPath: /scratch }
                - { name: runs, mountPath: /runs }
                - { name: shm, mountPath: /dev/shm }
          volumes:
            - name: scratch
              emptyDir: {}
            - name: shm # NCCL and DataLoader need more than a container's 64 MiB
              emptyDir: { medium: Memory }
            - name: runs
              persistentVolumeClaim: { claimName: runs }
    Worker:
      replicas: 1
      restartPolicy: OnFailure
      template: *pod
    PS:
      replicas: 1
      restartPolicy: OnFailure
      template: *pod
