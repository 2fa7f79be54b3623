apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: tasuki

resources: [namespace.yaml, redis.yaml, gateway.yaml, workers.yaml, network.yaml]

patches:
  - path: every-service.yaml
    target: { kind: Deployment, name: gateway|prefill|decode }
  - path: every-worker.yaml
    target: { kind: Deployment, name: prefill|decode }

# Where you pushed the images.
images:
  - { name: tasuki-gateway, newName: registry.example.com/tasuki-gateway, newTag: 0.1.0 }
  - { name: tasuki-cuda, newName: registry.example.com/tasuki-cuda, newTag: 0.1.0 }

# Any option can go here. A change rolls the pods.
configMapGenerator:
  - name: options
    literals:
      - TASUKI_MODEL=HuggingFaceTB/SmolLM2-360M-Instruct
      - TASUKI_DRAIN_TIMEOUT=30
