# A StatefulSet, so that each worker has a stable DNS name for the router.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: caravan
spec:
  serviceName: caravan
  replicas: 2
  podManagementPolicy: Parallel
  minReadySeconds: 60 # The router must resume using a worker before the next one restarts.
  selector:
    matchLabels: {app.kubernetes.io/name: caravan}
  template:
    metadata:
      labels: {app.kubernetes.io/name: caravan}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 30 # Longer than the 25 s default of --shutdown-grace.
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: caravan
          image: caravan
          args:
            - --model=HuggingFaceTB/SmolLM2-135M-Instruct
            - --api-keys-file=/keys/api-keys
            - --control-keys-file=/keys/control-keys
            - --http-listen=0.0.0.0:8000
            # Only the NetworkPolicy below protects these two ports.
            - --kv-events-zmq=tcp://*:5557
            - --kv-events-replay=tcp://*:5558
            - --kv-events-hash=sha256_cbor
            - --trusted-network
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: http, containerPort: 8000}
            - {name: kv-events, containerPort: 5557}
            - {name: kv-replay, containerPort: 5558}
            - {name: metrics, containerPort: 9464}
          # A worker sizes its threads and its KV pool from these limits.
          resources:
            limits: {cpu: "2", memory: 4Gi}
          # The ports open once the model has been downloaded and loaded.
          startupProbe:
            grpc: {port: 50051}
            periodSeconds: 5
            failureThreshold: 360
          readinessProbe:
            grpc: {port: 50051, service: caravan.v1.Inference}
            timeoutSeconds: 5
          livenessProbe:
            grpc: {port: 50051}
            timeoutSeconds: 5
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /cache}
            - {name: keys, mountPath: /keys, readOnly: true}
      volumes:
        - {name: models, emptyDir: {}}
        - name: keys
          secret:
            secretName: caravan
            items: [{key: api-keys, path: api-keys}, {key: control-keys, path: control-keys}]
---
apiVersion: v1
kind: Service
metadata:
  name: caravan
  labels: {app.kubernetes.io/name: caravan}
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: caravan}
  ports:
    - {name: grpc, port: 50051}
    - {name: http, port: 8000}
    - {name: kv-events, port: 5557}
    - {name: kv-replay, port: 5558}
    - {name: metrics, port: 9464}
---
# The KV events contain every tenant's prompts and need no key, so only the router may reach them.
# The metrics show each tenant's token counts, so only the namespace of Prometheus may read them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: caravan
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: caravan}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 50051}, {port: 8000}]
    - ports: [{port: 9464}]
      from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
    - ports: [{port: 5557}, {port: 5558}]
      from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: caravan-router}
