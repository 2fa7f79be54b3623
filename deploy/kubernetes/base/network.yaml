# Who may connect to what. Outgoing connections are open, for DNS, models and traces.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: closed-by-default
spec:
  podSelector: {}
  policyTypes: [Ingress]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: gateway
spec:
  podSelector:
    matchLabels: { app: gateway }
  ingress:
    - ports: [{ port: 8000 }, { port: 50051 }]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: redis
spec:
  podSelector:
    matchLabels: { app: redis }
  ingress:
    - from:
        - podSelector:
            matchExpressions: [{ key: app, operator: In, values: [gateway, prefill, decode] }]
      ports: [{ port: 6379 }]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: workers
spec:
  podSelector:
    matchExpressions: [{ key: app, operator: In, values: [prefill, decode] }]
  ingress:
    - from:
        - podSelector:
            matchLabels: { app: gateway }
      ports: [{ port: 50052 }]
    # Every port, since NIXL picks its own. They have no authentication: this is all that guards them.
    - from:
        - podSelector:
            matchExpressions: [{ key: app, operator: In, values: [prefill, decode] }]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: metrics
spec:
  podSelector:
    matchExpressions: [{ key: app, operator: In, values: [gateway, prefill, decode] }]
  ingress:
    - from:
        - podSelector:
            matchLabels: { app: prometheus }
        - namespaceSelector:
            matchLabels: { kubernetes.io/metadata.name: monitoring }
      ports: [{ port: 9180 }]
