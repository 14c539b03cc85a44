{{- $own := .Values.redis }}
{{- if not $own.url }}
{{- $selector := include "shoal.selector" (list . "redis") }}
# It stores nothing on disk: workers tell a new Redis what they have.
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "shoal.metadata" (list . "redis") | nindent 2 }}
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels:
      {{- $selector | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "shoal.podLabels" (list . "redis" $own) | nindent 8 }}
      {{- with $own.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      {{- include "shoal.pod" (list . $own) | nindent 6 }}
      automountServiceAccountToken: false
      containers:
        - name: redis
          image: {{ quote $own.image }}
          {{- include "shoal.confined" . | nindent 10 }}
          {{- include "shoal.resources" $own.resources | nindent 10 }}
          command: [redis-server]
          args: [
            --bind, 0.0.0.0, --port, "6380", --requirepass, $(REDIS_PASSWORD), --save, "",
            --maxmemory, {{ int $own.maxMemoryMb }}mb, --maxmemory-policy, allkeys-lru,
          ]
          env:
            {{- include "shoal.fromSecret" (list "REDIS_PASSWORD" (include "shoal.secretName" .) "redis-password") | nindent 12 }}
          ports:
            - {name: redis, containerPort: 6380}
          readinessProbe:
            tcpSocket: {port: redis}
          livenessProbe:
            tcpSocket: {port: redis}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "shoal.metadata" (list . "redis") | nindent 2 }}
spec:
  selector:
    {{- $selector | nindent 4 }}
  ports:
    - {name: redis, port: 6380, targetPort: redis}
{{- end }}
