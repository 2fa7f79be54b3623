# A patch: what prefill and decode have in common.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  progressDeadlineSeconds: 3900 # longer than the startup probe
  strategy:
    rollingUpdate: { maxSurge: 0, maxUnavailable: 1 } # so that an update needs no spare GPU
  template:
    spec:
      tolerations:
        - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
      containers:
        - name: tasuki
          image: tasuki-cuda
          env:
            - { name: TASUKI_PORT, value: "50052" }
            - { name: TASUKI_DEVICE, value: "cuda:0" } # `auto` would settle for the CPU
            - name: TASUKI_ADVERTISE
              valueFrom: { fieldRef: { fieldPath: status.podIP } }
            - name: HF_TOKEN
              valueFrom: { secretKeyRef: { name: tasuki, key: HF_TOKEN, optional: true } }
          ports:
            - { name: worker, containerPort: 50052 }
          resources:
            requests: { cpu: "4", memory: 16Gi }
            limits: { nvidia.com/gpu: 1 }
          volumeMounts:
            - { name: cache, mountPath: /cache }
      volumes:
        - { name: cache, emptyDir: {} }
