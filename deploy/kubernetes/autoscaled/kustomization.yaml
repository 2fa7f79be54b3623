# Each role scales on its own signal. KEDA must be installed, in the namespace `keda`.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: tasuki

resources: [../base, ../../prometheus, prometheus.yaml, scalers.yaml]

patches:
  # Otherwise each apply would undo the scaling.
  - target: { kind: Deployment, name: gateway|prefill|decode }
    patch: |
      - { op: remove, path: /spec/replicas }
  - target: { kind: ScaledObject }
    patch: |
      - op: add
        path: /spec/triggers/0/metadata/serverAddress
        value: http://prometheus.tasuki.svc:9090
      # With no data, hold the count rather than take it for no load.
      - { op: add, path: /spec/triggers/0/metadata/ignoreNullValues, value: "false" }
  # A worker takes minutes to start, and takes its cache with it when it goes.
  - target: { kind: ScaledObject, name: prefill|decode }
    patch: |
      - op: add
        path: /spec/advanced
        value:
          horizontalPodAutoscalerConfig:
            behavior:
              scaleUp:
                stabilizationWindowSeconds: 60
                policies: [{ type: Pods, value: 2, periodSeconds: 180 }]
              scaleDown:
                stabilizationWindowSeconds: 900
                policies: [{ type: Pods, value: 1, periodSeconds: 300 }]
