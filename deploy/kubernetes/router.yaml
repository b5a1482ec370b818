apiVersion: apps/v1
kind: Deployment
metadata:
  name: caravan-router
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: caravan-router}
  template:
    metadata:
      labels: {app.kubernetes.io/name: caravan-router}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: router
          image: caravan-router
          args:
            - --model=HuggingFaceTB/SmolLM2-135M-Instruct
            # One for each replica of the workers' StatefulSet. The workers check each client's key.
            - --worker=http://caravan-0.caravan:8000,tcp://caravan-0.caravan:5557,tcp://caravan-0.caravan:5558
            - --worker=http://caravan-1.caravan:8000,tcp://caravan-1.caravan:5557,tcp://caravan-1.caravan:5558
          ports:
            - {name: http, containerPort: 30000}
            - {name: metrics, containerPort: 29000}
          resources:
            requests: {cpu: 500m, memory: 512Mi}
            limits: {memory: 2Gi}
          # The router serves once its workers have loaded the model.
          startupProbe:
            httpGet: {path: /liveness, port: http}
            periodSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /readiness, port: http}
          livenessProbe:
            httpGet: {path: /liveness, port: http}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp} # For nginx's configuration and large request bodies.
      volumes:
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: caravan-router
  labels: {app.kubernetes.io/name: caravan-router}
spec:
  selector: {app.kubernetes.io/name: caravan-router}
  ports:
    - {name: http, port: 30000}
    - {name: metrics, port: 29000}
