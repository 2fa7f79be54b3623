# It is here because kustomize reads no file from above a kustomization's own folder.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
configMapGenerator:
  - name: prometheus
    files: [kubernetes.yaml, alerts.yaml]
