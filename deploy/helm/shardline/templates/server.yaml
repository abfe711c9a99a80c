apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "shardline.name" . }}
  labels:
    {{- include "shardline.serverLabels" . | nindent 4 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  {{- if gt (int .Values.nodes) 1 }}
  # A group has one node 0 at a time.
  strategy:
    type: Recreate
  {{- else if .Values.strategy }}
  strategy:
    {{- toYaml .Values.strategy | nindent 4 }}
  {{- else if gt (int .Values.gpus) 0 }}
  # A surplus pod would wait for ever for the GPUs that the old one holds.
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  {{- else }}
  # Kubernetes' default. Helm 4 can remove only what it has set, and Recreate must not find `rollingUpdate` left over.
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 25%, maxUnavailable: 25%}
  {{- end }}
  progressDeadlineSeconds: {{ add .Values.startupSeconds 600 }}
  selector:
    matchLabels:
      {{- include "shardline.serverLabels" . | nindent 6 }}
  template:
    {{- include "shardline.pod" (dict "root" . "worker" false) | trim | nindent 4 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "shardline.name" . }}
  labels:
    {{- include "shardline.serverLabels" . | nindent 4 }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "shardline.serverLabels" . | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.service.port }}, targetPort: http}
