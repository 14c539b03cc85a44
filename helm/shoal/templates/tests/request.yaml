apiVersion: v1
kind: Pod
metadata:
  {{- include "shoal.metadata" (list . "test") | nindent 2 }}
  annotations:
    helm.sh/hook: test
spec:
  {{- include "shoal.pod" (list . .Values.gateway) | nindent 2 }}
  automountServiceAccountToken: false
  restartPolicy: Never
  containers:
    - name: test
      {{- include "shoal.client" . | nindent 6 }}
      resources:
        requests: {cpu: 100m, memory: 256Mi}
      command:
        - shoal
        - generate
        {{- include "shoal.clientFlags" . | nindent 8 }}
        - --raw
        - --report
        - --max-tokens=8
        # Long enough to be handed off, if the context allows.
        - {{ repeat (min 48 (div (.Values.settings.max_context | default 1000) 16) | int) "The capital of France is Paris. " }}The capital of France is
      volumeMounts:
        {{- include "shoal.clientMounts" . | nindent 8 }}
  volumes:
    {{- include "shoal.clientVolumes" . | nindent 4 }}
