{{- $own := .Values.gateway }}
{{- $tls := .Values.tls }}
{{- $scheme := ternary "HTTPS" "HTTP" (ne "" $tls.secret) }}
{{- $selector := include "shoal.selector" (list . "gateway") }}
{{- $mounted := dict "tls" $tls.secret "client-ca" $tls.clientCaSecret }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "shoal.metadata" (list . "gateway") | nindent 2 }}
spec:
  replicas: {{ $own.replicas }}
  # No gateway is ready until the model is.
  progressDeadlineSeconds: 14400
  selector:
    matchLabels:
      {{- $selector | nindent 6 }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 100%}
  template:
    metadata:
      labels:
        {{- include "shoal.podLabels" (list . "gateway" $own) | nindent 8 }}
      {{- with $own.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      {{- include "shoal.pod" (list . $own) | nindent 6 }}
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: {{ include "shoal.graceSeconds" . }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- $selector | nindent 14 }}
      containers:
        - name: gateway
          {{- include "shoal.image" . | nindent 10 }}
          {{- include "shoal.confined" . | nindent 10 }}
          {{- include "shoal.resources" $own.resources | nindent 10 }}
          command:
            - shoal
            - gateway
            - --controller={{ include "shoal.controllerUrl" . }}
            - --host=0.0.0.0
            - --grpc-port=50051
            - --http-port=8000
            {{- with .Values.settings.log_format }}
            - --log-format={{ . }}
            {{- end }}
            {{- if $tls.secret }}
            - --tls-cert=/var/run/tls/tls.crt
            - --tls-key=/var/run/tls/tls.key
            {{- end }}
            {{- if $tls.clientCaSecret }}
            - --tls-client-ca=/var/run/client-ca/ca.crt
            {{- end }}
          env:
            {{- include "shoal.env" (list . $own dict) | indent 12 }}
            {{- include "shoal.clusterSecret" . | nindent 12 }}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: http, containerPort: 8000}
          startupProbe:
            httpGet: {path: /live, port: http, scheme: {{ $scheme }}}
            periodSeconds: 5
            failureThreshold: 2880
          readinessProbe:
            {{- if $tls.secret }}
            # The kubelet's gRPC probe cannot use TLS.
            httpGet: {path: /health, port: http, scheme: HTTPS}
            {{- else }}
            grpc: {port: 50051}
            {{- end }}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /live, port: http, scheme: {{ $scheme }}}
            timeoutSeconds: 10
          lifecycle:
            # Requests still arrive until every node has heard that this pod is leaving.
            preStop:
              exec:
                command: [sleep, "5"]
          volumeMounts:
            {{- include "shoal.scratchMounts" . | nindent 12 }}
            {{- include "shoal.secretMounts" $mounted | indent 12 }}
      volumes:
        {{- include "shoal.scratchVolumes" . | nindent 8 }}
        {{- include "shoal.secretVolumes" $mounted | indent 8 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "shoal.metadata" (list . "gateway") | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- $selector | nindent 4 }}
  ports:
    {{- if $tls.secret }}
    - {name: grpc, port: 50051, targetPort: grpc, appProtocol: tls}
    - {name: http, port: 8000, targetPort: http, appProtocol: https}
    {{- else }}
    - {name: grpc, port: 50051, targetPort: grpc, appProtocol: kubernetes.io/h2c}
    - {name: http, port: 8000, targetPort: http}
    {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "shoal.metadata" (list . "gateway") | nindent 2 }}
spec:
  maxUnavailable: {{ $own.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- $selector | nindent 6 }}
