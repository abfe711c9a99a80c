{{/* The pod of node 0, or with `worker` that of any other node. Takes a dict of `root` and `worker`. */}}
{{- define "shardline.pod" -}}
{{- $worker := .worker }}
{{- with .root }}
{{- $tenants := and .Values.tenantsSecret (not $worker) }}
metadata:
  labels:
    {{- include (ternary "shardline.workerLabels" "shardline.serverLabels" $worker) . | nindent 4 }}
  annotations:
    checksum/secrets: {{ include "shardline.secretData" . | sha256sum }}
    {{- with .Values.podAnnotations }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  terminationGracePeriodSeconds: {{ add .Values.preStopSeconds .Values.drainSeconds 10 }}
  enableServiceLinks: false
  automountServiceAccountToken: false
  {{- $placement := pick .Values "nodeSelector" "tolerations" "affinity" }}
  {{- $_ := set $placement "securityContext" .Values.podSecurityContext }}
  {{- $_ := set $placement "imagePullSecrets" .Values.image.pullSecrets }}
  {{- range $key, $value := $placement }}
  {{- if $value }}
  {{- dict $key $value | toYaml | nindent 2 }}
  {{- end }}
  {{- end }}
  containers:
    - name: shardline
      image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
      imagePullPolicy: {{ .Values.image.pullPolicy }}
      command: [shardline, serve]
      {{- with .Values.args }}
      args:
        {{- range . }}
        - {{ include "shardline.text" . }}
        {{- end }}
      {{- end }}
      env:
        {{- range $name, $value := mergeOverwrite (include "shardline.variables" . | fromYaml) .Values.env }}
        - name: {{ $name }}
          value: {{ include "shardline.text" $value }}
        {{- end }}
        {{- if $worker }}
        - name: NODE_RANK
          valueFrom:
            fieldRef:
              fieldPath: metadata.labels['apps.kubernetes.io/pod-index']
        {{- end }}
      {{- with include "shardline.secretName" . }}
      envFrom:
        - secretRef:
            name: {{ . }}
      {{- end }}
      {{- if not $worker }}
      {{- include "shardline.probes" . | nindent 6 }}
      {{- end }}
      {{- if .Values.preStopSeconds }}
      lifecycle:
        preStop:
          exec:
            command: [sleep, {{ .Values.preStopSeconds | quote }}]
      {{- end }}
      {{- $gpus := dict }}
      {{- if gt (int .Values.gpus) 0 }}
      {{- $gpus = dict "limits" (dict .Values.gpuResource (toString .Values.gpus)) }}
      {{- end }}
      resources:
        {{- mergeOverwrite (deepCopy .Values.resources) $gpus | toYaml | nindent 8 }}
      securityContext:
        {{- toYaml .Values.securityContext | nindent 8 }}
      volumeMounts:
        - {name: cache, mountPath: /data}
        - {name: scratch, mountPath: /tmp}
        - {name: shared-memory, mountPath: /dev/shm}
        {{- if (.Values.state).existingClaim }}
        - {name: state, mountPath: /state}
        {{- end }}
        {{- if $tenants }}
        {{- /* Kubernetes updates a mounted directory, but not a file that is mounted with subPath. */}}
        - {name: tenants, mountPath: /etc/shardline/tenants, readOnly: true}
        {{- end }}
  volumes:
    {{- if $tenants }}
    - name: tenants
      secret:
        secretName: {{ .Values.tenantsSecret | quote }}
    {{- end }}
    - name: cache
      {{- if .Values.cache.existingClaim }}
      persistentVolumeClaim:
        claimName: {{ .Values.cache.existingClaim }}
      {{- else }}
      emptyDir: {}
      {{- end }}
    {{- with (.Values.state).existingClaim }}
    - name: state
      persistentVolumeClaim:
        claimName: {{ . | quote }}
    {{- end }}
    - name: scratch
      emptyDir: {}
    - name: shared-memory
      emptyDir:
        medium: Memory
        sizeLimit: {{ .Values.sharedMemory }}
{{- end }}
{{- end }}

{{- define "shardline.variables" -}}
MODEL_ID: {{ .Values.model.id | quote }}
{{- with .Values.model.revision }}
REVISION: {{ . | quote }}
{{- end }}
{{- with .Values.model.servedName }}
SERVED_MODEL_NAME: {{ . | quote }}
{{- end }}
DEVICE: {{ ternary "cuda" "cpu" (gt (int .Values.gpus) 0) }}
NUM_SHARD: {{ mul (max .Values.gpus 1) .Values.nodes }}
{{- if gt (int .Values.pipelineStages) 1 }}
{{- if mod (mul (max .Values.gpus 1) .Values.nodes) .Values.pipelineStages }}
{{- fail "pipelineStages must divide the number of shards, which is gpus x nodes" }}
{{- end }}
PIPELINE_PARALLEL_SIZE: {{ .Values.pipelineStages }}
{{- end }}
{{- if .Values.expertParallel }}
ENABLE_EXPERT_PARALLEL: true
{{- end }}
HOSTNAME: 0.0.0.0
PORT: {{ .Values.port }}
{{- if .Values.tenantsSecret }}
API_KEYS_FILE: /etc/shardline/tenants/keys.toml
{{- end }}
{{- if (.Values.state).existingClaim }}
STATE_DIR: /state
{{- end }}
GRACEFUL_TERMINATION_TIMEOUT: {{ .Values.drainSeconds }}
JSON_OUTPUT: true
HF_HOME: /data
TMPDIR: /tmp
{{- if gt (int .Values.nodes) 1 }}
NNODES: {{ .Values.nodes }}
MASTER_ADDR: {{ include "shardline.name" . }}-master
MASTER_PORT: {{ .Values.masterPort }}
{{- end }}
{{- end }}

{{- define "shardline.probes" -}}
ports:
  - {name: http, containerPort: {{ .Values.port }}}
startupProbe:
  httpGet: {path: /health, port: http}
  periodSeconds: 2
  failureThreshold: {{ max (div .Values.startupSeconds 2) 1 }}
readinessProbe:
  httpGet: {path: /health, port: http}
  periodSeconds: 5
  timeoutSeconds: 3
# Unlike /health, /live stays 200 during a drain and while the shards restart.
livenessProbe:
  httpGet: {path: /live, port: http}
  periodSeconds: 10
  timeoutSeconds: 5
{{- end }}
