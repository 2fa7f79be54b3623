apiVersion: v1
kind: Namespace
metadata:
  name: tasuki
  labels:
    pod-security.kubernetes.io/enforce: restricted
