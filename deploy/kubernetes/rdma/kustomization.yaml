# Pages move over InfiniBand or RoCE.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources: [../base] # or ../autoscaled

patches:
  - path: every-worker.yaml
    target: { kind: Deployment, name: prefill|decode }
