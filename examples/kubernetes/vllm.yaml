# A vLLM prefill pool, a decode pool, and a router between them.
#
# THIS HAS NOT BEEN RUN ON A CLUSTER. docs/kubernetes.md explains it, and says what has been tested.
# Create the namespace `serving` and the Secret `akv-keys` as that page shows, and change each line
# that is marked EDIT.

# The settings that prefill and decode share.
apiVersion: v1
kind: ConfigMap
metadata:
  name: workers
  namespace: serving
data:
  MODEL: Qwen/Qwen3-8B  # EDIT
  MODEL_REVISION: main  # EDIT: name a commit, so that a pod that starts later gets the same weights
  KV_TRANSFER_CONFIG: >-
    {"kv_connector": "AkvConnector", "kv_connector_module_path": "akv.integrations.vllm",
    "kv_role": "kv_both", "kv_load_failure_policy": "recompute",
    "kv_connector_extra_config": {"claim_timeout": "60s"}}
  VLLM_HTTP_TIMEOUT_KEEP_ALIVE: "3600"  # or vLLM may close a connection as the router reuses it
  AKV_LISTEN: tcp://0.0.0.0:5600  # rank 0's control port; the other ranks count up from it
  AKV_TRANSPORT_OPTIONS: '{"port": "5700"}'  # rank 0's data port; the same applies
  AKV_PEERS: 10.244.0.0/16  # EDIT: your cluster's pod network
  AKV_KEY: /etc/akv/fleet.key
  AKV_OPERATORS: /etc/akv/operator.pub
  AKV_DRAIN_TIMEOUT: 10s
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: prefill
  namespace: serving
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}  # a new pod is ready before an old one drains
  selector:
    matchLabels: {app: worker, role: prefill}
  template:
    metadata:
      labels: {app: worker, role: prefill}
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 165  # preStop, then --shutdown-timeout, then time to exit
      containers:
        - name: vllm
          image: vllm-with-akv:1  # EDIT
          command: [vllm, serve]
          args:
            - $(MODEL)
            - --revision=$(MODEL_REVISION)
            - --host=$(POD_IP)
            - --port=8000
            - --tensor-parallel-size=2
            - --gpu-memory-utilization=0.9
            - --shutdown-timeout=120
            - --kv-transfer-config=$(KV_TRANSFER_CONFIG)
          envFrom:
            - configMapRef: {name: workers}
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - name: AKV_ADVERTISE
              value: $(POD_IP)
          ports:  # each rank has a control port and a data port
            - {name: http, containerPort: 8000}
            - {name: akv-control-0, containerPort: 5600}
            - {name: akv-control-1, containerPort: 5601}
            - {name: akv-data-0, containerPort: 5700}
            - {name: akv-data-1, containerPort: 5701}
          startupProbe:  # 30 minutes to download and load the model
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            failureThreshold: 180
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop:  # requests that the router has already assigned to this pod still arrive
              exec:
                command: [sleep, "30"]
          resources:
            requests: {cpu: "8"}
            limits:
              memory: 64Gi
              nvidia.com/gpu: 2
              rdma/hca: 1  # EDIT: your cluster's RDMA resource. Without RDMA, delete this line.
          securityContext:
            capabilities:
              add: [IPC_LOCK]  # RDMA locks the memory that it registers
          volumeMounts:
            - {name: keys, mountPath: /etc/akv, readOnly: true}  # a subPath would never be updated
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: keys
          secret: {secretName: akv-keys, defaultMode: 0400}
        - name: shm  # for vLLM's ranks to talk to each other
          emptyDir: {medium: Memory, sizeLimit: 8Gi}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: decode
  namespace: serving
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}  # a new pod is ready before an old one drains
  selector:
    matchLabels: {app: worker, role: decode}
  template:
    metadata:
      labels: {app: worker, role: decode}
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 165  # preStop, then --shutdown-timeout, then time to exit
      containers:
        - name: vllm
          image: vllm-with-akv:1  # EDIT
          command: [vllm, serve]
          args:
            - $(MODEL)
            - --revision=$(MODEL_REVISION)
            - --host=$(POD_IP)
            - --port=8000
            - --tensor-parallel-size=2
            - --gpu-memory-utilization=0.9
            - --shutdown-timeout=120
            - --kv-transfer-config=$(KV_TRANSFER_CONFIG)
          envFrom:
            - configMapRef: {name: workers}
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - name: AKV_ADVERTISE
              value: $(POD_IP)
          ports:  # each rank has a control port and a data port
            - {name: http, containerPort: 8000}
            - {name: akv-control-0, containerPort: 5600}
            - {name: akv-control-1, containerPort: 5601}
            - {name: akv-data-0, containerPort: 5700}
            - {name: akv-data-1, containerPort: 5701}
          startupProbe:  # 30 minutes to download and load the model
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            failureThreshold: 180
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop:  # requests that the router has already assigned to this pod still arrive
              exec:
                command: [sleep, "30"]
          resources:
            requests: {cpu: "8"}
            limits:
              memory: 64Gi
              nvidia.com/gpu: 2
              rdma/hca: 1  # EDIT: your cluster's RDMA resource. Without RDMA, delete this line.
          securityContext:
            capabilities:
              add: [IPC_LOCK]  # RDMA locks the memory that it registers
          volumeMounts:
            - {name: keys, mountPath: /etc/akv, readOnly: true}  # a subPath would never be updated
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: keys
          secret: {secretName: akv-keys, defaultMode: 0400}
        - name: shm  # for vLLM's ranks to talk to each other
          emptyDir: {medium: Memory, sizeLimit: 8Gi}
---
# The router watches the workers' pods, and calls each at its own address.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: router
  namespace: serving
spec:
  replicas: 1
  selector:
    matchLabels: {app: router}
  template:
    metadata:
      labels: {app: router}
    spec:
      serviceAccountName: router
      terminationGracePeriodSeconds: 165
      containers:
        - name: router
          image: vllm-router:1  # EDIT
          command: [vllm-router]
          args:
            - --vllm-pd-disaggregation
            - --host=0.0.0.0
            - --port=8000
            - --service-discovery
            - --service-discovery-namespace=$(NAMESPACE)
            - --service-discovery-port=8000
            - --prefill-selector=role=prefill
            - --decode-selector=role=decode
            - --worker-startup-check-interval=1
          env:
            - name: NAMESPACE
              valueFrom:
                fieldRef: {fieldPath: metadata.namespace}
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe:
            httpGet: {path: /readiness, port: http}
          livenessProbe:
            httpGet: {path: /liveness, port: http}
            initialDelaySeconds: 30
          lifecycle:
            preStop:  # the Service needs a moment to stop sending connections here
              exec:
                command: [sleep, "10"]
          resources:
            requests: {cpu: "1", memory: 1Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: router
  namespace: serving
spec:
  selector: {app: router}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: router
  namespace: serving
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: watch-pods
  namespace: serving
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: router
  namespace: serving
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: watch-pods}
subjects:
  - {kind: ServiceAccount, name: router, namespace: serving}
---
# NIXL's ports have no authentication, so only other workers may reach them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: workers
  namespace: serving
spec:
  podSelector:
    matchLabels: {app: worker}
  policyTypes: [Ingress]
  ingress:
    - from:  # on every port, because NIXL chooses its own
        - podSelector:
            matchLabels: {app: worker}
    - from:
        - podSelector:
            matchLabels: {app: router}
      ports:
        - {protocol: TCP, port: 8000}
