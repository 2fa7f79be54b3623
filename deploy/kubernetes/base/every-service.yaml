# A patch: what the gateway and the workers have in common.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    spec:
      terminationGracePeriodSeconds: 45 # longer than the drain and the gateway's preStop
      enableServiceLinks: false # a Service called tasuki would set TASUKI_PORT
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: tasuki
          envFrom:
            - configMapRef: { name: options }
          env:
            - { name: TASUKI_HOST, value: 0.0.0.0 }
            - { name: TASUKI_METRICS_PORT, value: "9180" }
            - name: REDIS_PASSWORD
              valueFrom: { secretKeyRef: { name: tasuki, key: REDIS_PASSWORD } }
            - { name: TASUKI_REDIS, value: "redis://:$(REDIS_PASSWORD)@redis:6379" }
            - name: TASUKI_CLUSTER_SECRET
              valueFrom: { secretKeyRef: { name: tasuki, key: TASUKI_CLUSTER_SECRET } }
          ports:
            - { name: metrics, containerPort: 9180 }
          # An hour, since a worker opens this port only once it has downloaded and loaded its model.
          startupProbe:
            httpGet: { path: /live, port: metrics }
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 720
          readinessProbe:
            httpGet: { path: /health, port: metrics }
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: { path: /live, port: metrics }
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: tmp, mountPath: /tmp }
      volumes:
        - { name: tmp, emptyDir: {} }
