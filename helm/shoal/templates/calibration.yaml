{{- define "shoal.calibrationPod" -}}
{{- $values := .Values }}
{{- $device := ternary "cpu" (include "shoal.device" .) $values.calibration.onCpu }}
{{- $resources := $values.calibration.resources | default $values.decode.resources }}
{{- $gpus := $values.calibration.tensorParallel | default (max $values.prefill.tensorParallel $values.decode.tensorParallel) }}
{{- $text := $values.calibration.textConfigMap -}}
metadata:
  labels:
    {{- include "shoal.podLabels" (list . "calibration" $values.decode) | nindent 4 }}
spec:
  {{- include "shoal.pod" (list . (merge (pick $values.calibration "priorityClassName") (deepCopy $values.decode))) | nindent 2 }}
  automountServiceAccountToken: false
  # A failed pod is then kept, with the reason in its log and its status.
  restartPolicy: Never
  {{- if and $values.runtimeClassName (eq "cuda" $device) }}
  runtimeClassName: {{ quote $values.runtimeClassName }}
  {{- end }}
  containers:
    - name: calibration
      {{- include "shoal.image" . | nindent 6 }}
      {{- include "shoal.confined" . | nindent 6 }}
      {{- include "shoal.workerResources" (list . (dict "resources" $resources "tensorParallel" (ternary $gpus 0 (eq "cuda" $device))) dict) | nindent 6 }}
      terminationMessagePolicy: FallbackToLogsOnError
      command:
        - shoal
        - calibrate
        - --controller={{ include "shoal.controllerUrl" . }}
        - --out=/var/cache/shoal/{{ include "shoal.profileName" . }}
        - --device={{ $device }}
        - --dtype={{ $values.settings.dtype | default "auto" }}
        {{- range include "shoal.calibrationFlags" . | fromJsonArray }}
        - {{ quote . }}
        {{- end }}
        {{- if $text }}
        - --text=/var/run/shoal/text
        {{- end }}
        - "--"
        - {{ include "shoal.literal" (include "shoal.model" .) }}
      env:
        {{- $variables := include "shoal.modelVariables" . | fromYaml }}
        {{- $_ := set $variables "OMP_NUM_THREADS" (include "shoal.cores" $resources) }}
        {{- include "shoal.env" (list . $values.decode $variables) | indent 8 }}
        {{- include "shoal.clusterSecret" . | nindent 8 }}
        {{- include "shoal.hubToken" . | nindent 8 }}
      volumeMounts:
        {{- include "shoal.scratchMounts" . | nindent 8 }}
        - {name: shared-memory, mountPath: /dev/shm}
        - {name: data, mountPath: /var/lib/shoal}
        {{- include "shoal.extra" $values.extraVolumeMounts | nindent 8 }}
        {{- if $text }}
        - {name: text, mountPath: /var/run/shoal, readOnly: true}
        {{- end }}
  volumes:
    {{- include "shoal.scratchVolumes" . | nindent 4 }}
    {{- include "shoal.dataVolume" (list . $values.storage.shared) | nindent 4 }}
    - name: shared-memory
      emptyDir: {medium: Memory, sizeLimit: {{ $values.decode.sharedMemory | quote }}}
    {{- include "shoal.extra" $values.extraVolumes | nindent 4 }}
    {{- with $text }}
    - name: text
      configMap: {name: {{ quote . }}}
    {{- end }}
{{- end }}

{{- if include "shoal.calibrates" . }}
{{- $pod := include "shoal.calibrationPod" . }}
apiVersion: batch/v1
kind: Job
metadata:
  # A Job cannot be changed, only replaced. One whose profile the controller has ends at once.
  name: {{ include "shoal.name" . }}-calibration-{{ sha256sum $pod | trunc 8 }}
  labels:
    {{- include "shoal.selector" (list . "calibration") | nindent 4 }}
spec:
  backoffLimit: 3
  template:
    {{- $pod | nindent 4 }}
{{- end }}
