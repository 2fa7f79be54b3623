# Each query sums over a role's pods, and the role gets that sum divided by the threshold.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: prefill
spec:
  scaleTargetRef: { name: prefill }
  minReplicaCount: 1
  maxReplicaCount: 4
  triggers:
    - type: prometheus
      metricType: AverageValue
      metadata:
        query: sum(avg_over_time(tasuki_queue_seconds{role="prefill"}[1m]))
        threshold: "1"
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: decode
spec:
  scaleTargetRef: { name: decode }
  minReplicaCount: 2
  maxReplicaCount: 8
  triggers:
    - type: prometheus
      metricType: AverageValue
      metadata:
        query: sum(avg_over_time(tasuki_kv_usage_ratio{role="decode"}[1m]))
        threshold: "0.7"
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: gateway
spec:
  scaleTargetRef: { name: gateway }
  minReplicaCount: 2
  maxReplicaCount: 8
  triggers:
    - type: prometheus
      metricType: AverageValue
      metadata:
        query: sum(avg_over_time(tasuki_open_requests[1m]))
        threshold: "256"
