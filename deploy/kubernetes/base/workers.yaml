# Workers need no Service: each lists its own address in Redis.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: prefill
spec:
  replicas: 1
  selector:
    matchLabels: { app: prefill }
  template:
    metadata:
      labels: { app: prefill }
    spec:
      containers:
        - { name: tasuki, args: [prefill] }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: decode
spec:
  replicas: 2 # so that streams have somewhere to move during an update
  selector:
    matchLabels: { app: decode }
  template:
    metadata:
      labels: { app: decode }
    spec:
      containers:
        - { name: tasuki, args: [decode] }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: decode
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app: decode }
