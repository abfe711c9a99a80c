{{- if gt (int .Values.nodes) 1 }}
{{- if not (or .Values.secrets.groupSecret .Values.secrets.existingSecret) }}
{{- fail "nodes above 1 needs secrets.groupSecret, or secrets.existingSecret with the key SHARDLINE_GROUP_SECRET" }}
{{- end }}
{{- if or .Values.autoscaling.enabled (gt (int .Values.replicas) 1) }}
{{- fail "a group of several nodes has one replica and no autoscaling; install the chart again for another group" }}
{{- end }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ include "shardline.name" . }}-worker
  labels:
    {{- include "shardline.workerLabels" . | nindent 4 }}
spec:
  serviceName: {{ include "shardline.name" . }}-worker
  replicas: {{ mul (sub .Values.nodes 1) .Values.replicas }}
  # A pod's index is its node rank.
  ordinals:
    start: 1
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      {{- include "shardline.workerLabels" . | nindent 6 }}
  template:
    {{- include "shardline.pod" (dict "root" . "worker" true) | trim | nindent 4 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "shardline.name" . }}-worker
  labels:
    {{- include "shardline.workerLabels" . | nindent 4 }}
spec:
  clusterIP: None
  selector:
    {{- include "shardline.workerLabels" . | nindent 4 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "shardline.name" . }}-master
  labels:
    {{- include "shardline.labels" . | nindent 4 }}
spec:
  clusterIP: None
  # Node 0 cannot become ready until the others have found it.
  publishNotReadyAddresses: true
  selector:
    {{- include "shardline.serverLabels" . | nindent 4 }}
  ports:
    - {name: master, port: {{ .Values.masterPort }}}
---
# torch.distributed authenticates nobody, so only the group's own pods may reach anything but the HTTP port.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "shardline.name" . }}
  labels:
    {{- include "shardline.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "shardline.labels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: http
    - from:
        - podSelector:
            matchLabels:
              {{- include "shardline.labels" . | nindent 14 }}
{{- end }}
