{{- with $own := .Values.loadTest }}
{{- if .enabled }}
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ include "shoal.name" $ }}-load-test-{{ $.Release.Revision }}
  labels:
    {{- include "shoal.selector" (list $ "load-test") | nindent 4 }}
spec:
  backoffLimit: 0
  template:
    metadata:
      labels:
        {{- include "shoal.selector" (list $ "load-test") | nindent 8 }}
    spec:
      {{- include "shoal.pod" (list $ $.Values.gateway) | nindent 6 }}
      automountServiceAccountToken: false
      restartPolicy: Never
      containers:
        - name: load-test
          {{- include "shoal.client" $ | nindent 10 }}
            {{- include "shoal.fromSecret" (list "SHOAL_ADMIN_KEY" (include "shoal.secretName" $) "admin-key") | nindent 12 }}
          {{- include "shoal.resources" .resources | nindent 10 }}
          command:
            - shoal
            - loadtest
            {{- include "shoal.clientFlags" $ | nindent 12 }}
            - --http-port=8000
            {{- if .traceConfigMap }}
            - --trace=/var/run/shoal/trace
            {{- end }}
            {{- range .args }}
            - {{ include "shoal.literal" . }}
            {{- end }}
          volumeMounts:
            {{- include "shoal.clientMounts" $ | nindent 12 }}
            {{- if .traceConfigMap }}
            - {name: trace, mountPath: /var/run/shoal, readOnly: true}
            {{- end }}
      volumes:
        {{- include "shoal.clientVolumes" $ | nindent 8 }}
        {{- with .traceConfigMap }}
        - name: trace
          configMap: {name: {{ quote . }}}
        {{- end }}
{{- end }}
{{- end }}
