# There is no IPC_LOCK here, since it does nothing for a user other than root. The nodes' container
# runtime needs LimitMEMLOCK=infinity instead.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    spec:
      containers:
        - name: tasuki
          env:
            - { name: TASUKI_TRANSPORT, value: nixl }
            # With no tcp among them, a broken fabric is an error and not a slow link.
            - { name: UCX_TLS, value: "rc,cuda_copy,self" }
          resources:
            limits:
              rdma/rdma_shared_device_a: 1 # as your RDMA device plugin names it
