{{/*
We write the `ray start` commands ourselves, so that the tests run just what a cluster would.
Ray's autoscaler reads rayStartParams, so one map gives both.
*/}}
{{- define "shoal.rayStart" -}}
ray start --node-ip-address="$POD_IP" --object-store-memory=536870912
{{- range $name, $value := . }} --{{ $name }}={{ $value }}{{ end }}
{{- end }}

{{- define "shoal.rayVariables" -}}
RAY_AUTH_MODE: token
RAY_USAGE_STATS_ENABLED: "0"
RAY_USAGE_STATS_REPORT_URL: "disabled:"
RAY_gcs_rpc_server_reconnect_timeout_s: "30"
# Our hook has drained the worker by then. Ray's wait would only give its successor time to join.
RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S: "0"
{{- end }}

{{- define "shoal.rayToken" -}}
{{ include "shoal.fromSecret" (list "RAY_AUTH_TOKEN" (include "shoal.secretName" .) "ray-token") }}
{{- end }}

{{/* Given a list of the root, the pod's values, and further variables. */}}
{{- define "shoal.rayEnv" -}}
{{- $root := first . }}
{{- $variables := merge (last .) (include "shoal.rayVariables" $root | fromYaml) (include "shoal.modelVariables" $root | fromYaml) -}}
- name: POD_IP
  valueFrom:
    fieldRef: {fieldPath: status.podIP}
{{ include "shoal.rayToken" $root }}
{{- include "shoal.env" (list $root (index . 1) $variables) }}
{{ include "shoal.hubToken" $root }}
{{- end }}

{{- define "shoal.rayMounts" -}}
{{ include "shoal.scratchMounts" . }}
- {name: shared-memory, mountPath: /dev/shm}
- {name: config, mountPath: /etc/shoal, readOnly: true}
- {name: data, mountPath: /var/lib/shoal}
{{- include "shoal.extra" .Values.extraVolumeMounts }}
{{- end }}

{{/* Given a list of the root, the pod's values, and whether the pod has the claim. */}}
{{- define "shoal.rayVolumes" -}}
{{ include "shoal.scratchVolumes" . }}
- name: shared-memory
  emptyDir: {medium: Memory, sizeLimit: {{ (index . 1).sharedMemory | quote }}}
- name: config
  configMap: {name: {{ include "shoal.name" (first .) }}-config}
{{ include "shoal.dataVolume" (list (first .) (last .)) }}
{{- include "shoal.extra" (first .).Values.extraVolumes }}
{{- end }}

{{- define "shoal.headGroup" -}}
{{- $values := .Values }}
{{- $parameters := dict "num-cpus" "0" "num-gpus" "0" "port" "6379" "include-dashboard" "false" "dashboard-host" "localhost" }}
{{- $annotations := dict "cluster-autoscaler.kubernetes.io/safe-to-evict" "false" "checksum/settings" (include "shoal.settingsChecksum" .) -}}
rayStartParams: {{ toJson $parameters }}
template:
  metadata:
    labels:
      {{- include "shoal.podLabels" (list . "head" $values.head) | nindent 6 }}
    annotations: {{ mergeOverwrite $annotations $values.head.podAnnotations | toJson }}
  spec:
    {{- include "shoal.pod" (list . $values.head) | nindent 4 }}
    automountServiceAccountToken: {{ $values.settings.autoscale | default false }}
    containers:
      - name: head
        {{- include "shoal.image" . | nindent 8 }}
        {{- include "shoal.confined" . | nindent 8 }}
        {{- include "shoal.resources" $values.head.resources | nindent 8 }}
        command: [bash, -c]
        # One container, so that Ray and the controller always start again together.
        args:
          - |
            ulimit -n "$(ulimit -Hn)"
            {{ include "shoal.rayStart" $parameters }} --head --no-monitor || exit
            exec shoal controller --config /etc/shoal/settings.yaml --keys /var/run/shoal \
              --ray "$POD_IP:6379" {{ if include "shoal.calibrates" . }}--calibration-job {{ end }}\
              --prefill-cores {{ include "shoal.cores" $values.prefill.resources }} --decode-cores {{ include "shoal.cores" $values.decode.resources }}
        env:
          {{- include "shoal.rayEnv" (list . $values.head dict) | nindent 10 }}
          {{- include "shoal.clusterSecret" . | nindent 10 }}
          {{- with $values.redis }}
          {{- if not .url }}
          {{- include "shoal.fromSecret" (list "SHOAL_REDIS_PASSWORD" (include "shoal.secretName" $) "redis-password") | nindent 10 }}
          {{- else if .passwordSecret }}
          {{- include "shoal.fromSecret" (list "SHOAL_REDIS_PASSWORD" .passwordSecret .passwordKey) | nindent 10 }}
          {{- end }}
          {{- end }}
        ports:
          - {name: gcs-server, containerPort: 6379}
          - {name: controller, containerPort: 8001}
        startupProbe:
          httpGet: {path: /live, port: controller}
          periodSeconds: 5
          failureThreshold: 60
        readinessProbe:
          tcpSocket: {port: controller}
        livenessProbe:
          httpGet: {path: /live, port: controller}
          timeoutSeconds: 10
          failureThreshold: 6
        volumeMounts:
          {{- include "shoal.rayMounts" . | nindent 10 }}
          - {name: keys, mountPath: /var/run/shoal, readOnly: true}
    volumes:
      {{- include "shoal.rayVolumes" (list . $values.head true) | nindent 6 }}
      - name: keys
        secret: {secretName: {{ include "shoal.secretName" . | quote }}}
{{- end }}

{{/* Given a list of the root, the role, and the group as it is now in the cluster. */}}
{{- define "shoal.workerGroup" -}}
{{- $root := first . }}
{{- $role := index . 1 }}
{{- $values := $root.Values }}
{{- $own := get $values $role }}
{{- $hasGpu := eq "cuda" (include "shoal.device" $root) }}
{{- $parameters := dict
  "num-cpus" (include "shoal.cores" $own.resources)
  "num-gpus" (ternary (toString $own.tensorParallel) "0" $hasGpu)
  "node-manager-port" "8076"
  "resources" (dict (printf "shoal_%s" $role) 1 | toJson | quote)
}}
{{- $bounds := include "shoal.bounds" (list $root $role) | fromJson }}
{{- $live := ternary (last .) dict (eq true ($values.settings.autoscale | default false)) -}}
groupName: {{ $role }}
{{- /* An upgrade leaves the number where the autoscaler has put it. */}}
replicas: {{ dig "replicas" $own.replicas $live | max $bounds.least | min $bounds.most }}
minReplicas: {{ $bounds.least }}
maxReplicas: {{ $bounds.most }}
{{- range $name, $value := pick $live "scaleStrategy" "numOfHosts" "priority" }}
{{ $name }}: {{ toJson $value }}
{{- end }}
rayStartParams: {{ toJson $parameters }}
template:
  metadata:
    labels:
      {{- include "shoal.podLabels" (list $root $role $own) | nindent 6 }}
    {{- with $own.podAnnotations }}
    annotations: {{ toJson . }}
    {{- end }}
  spec:
    {{- include "shoal.pod" (list $root $own) | nindent 4 }}
    automountServiceAccountToken: false
    terminationGracePeriodSeconds: {{ include "shoal.graceSeconds" $root }}
    {{- if and $hasGpu $values.runtimeClassName }}
    runtimeClassName: {{ quote $values.runtimeClassName }}
    {{- end }}
    containers:
      - name: {{ $role }}
        {{- include "shoal.image" $root | nindent 8 }}
        {{- include "shoal.confined" . | nindent 8 }}
        {{- include "shoal.workerResources" (list $root $own (ternary (dict $values.rdma.resource (ternary $own.tensorParallel 1 $values.rdma.perRank)) dict $values.rdma.enabled)) | nindent 8 }}
        command: [bash, -c]
        # KubeRay sets RAY_ADDRESS. Waiting here spares a restarted container the back-off.
        args:
          - |
            trap exit TERM
            ulimit -n "$(ulimit -Hn)" -l "$(ulimit -Hl)"
            rm -f "$SHOAL_WORKER_PID_FILE"
            until ray health-check --address "$RAY_ADDRESS" &>/dev/null; do sleep 2; done
            exec {{ include "shoal.rayStart" $parameters }} --address="$RAY_ADDRESS" --block
        env:
          {{- include "shoal.rayEnv" (list $root $own (dict "SHOAL_WORKER_PID_FILE" "/var/cache/shoal/worker.pid")) | nindent 10 }}
        ports:
          # With the default spelt out, Helm sees no conflict with a group that the autoscaler changed.
          - {name: raylet, containerPort: 8076, protocol: TCP}
        startupProbe:
          tcpSocket: {port: raylet}
          periodSeconds: 5
          failureThreshold: 360
        # The file is written once the worker has warmed its kernels and joined the scheduler.
        readinessProbe:
          exec:
            command: [bash, -c, 'kill -0 "$(<"$SHOAL_WORKER_PID_FILE")"']
          periodSeconds: 5
          timeoutSeconds: 5
        livenessProbe:
          tcpSocket: {port: raylet}
          timeoutSeconds: 5
        lifecycle:
          preStop:
            exec:
              command:
                - bash
                - -c
                - |
                  worker=$(<"$SHOAL_WORKER_PID_FILE") && kill "$worker" || exit 0
                  while kill -0 "$worker" 2>/dev/null; do sleep 0.1; done
        volumeMounts:
          {{- include "shoal.rayMounts" $root | nindent 10 }}
          {{- if $values.diskCache.volume }}
          - {name: disk-cache, mountPath: /var/lib/shoal-prefixes}
          {{- end }}
    volumes:
      {{- include "shoal.rayVolumes" (list $root $own $values.storage.shared) | nindent 6 }}
      {{- with $values.diskCache.volume }}
      - {{ merge (dict "name" "disk-cache") . | toJson }}
      {{- end }}
{{- end }}

{{- define "shoal.graceSeconds" -}}
{{ dig "drain_timeout_s" 30 .Values.settings | include "shoal.seconds" | ceil | int | add 20 }}
{{- end }}
