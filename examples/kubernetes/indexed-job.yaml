# Two workers and a parameter server on plain Kubernetes. A pod's index is its rank, and the last one serves.
# It needs an image with Paceline and train.py, the Secret `paceline` and the claim `runs`: see docs/clusters.md.
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None # headless: the pod with index 0 is train-0.train
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 3 # keep completions, parallelism and WORLD_SIZE equal
  parallelism: 3
  backoffLimit: 10
  template:
    spec:
      subdomain: train
      restartPolicy: OnFailure
      terminationGracePeriodSeconds: 90 # time for the checkpoint that SIGTERM asks for
      containers:
        - name: train
          image: registry.example.com/train:1
          command: [python, train.py, --directory, /runs/train]
          env:
            - name: WORLD_SIZE
              value: "3"
            - name: PACELINE_SERVERS
              value: "1"
            - name: RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - name: MASTER_ADDR
              value: train-0.train
            - name: PACELINE_PORT
              value: "2222"
            - name: PACELINE_JOB # a pod that is left from an earlier Job of this name cannot join
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['batch.kubernetes.io/controller-uid']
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
