# All that a Roost controller does, in one namespace:
#   kubectl apply -n NAMESPACE -f deploy/rbac.yaml
# Give the service account to the controller's pod, or bind the role to a user. Hosts need neither.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: roost-controller
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: roost-controller
rules:
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [create, list, deletecollection]
  # The token. It is patched to make the Jobs its owners.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create, get, patch, delete]
  # A pod that is replaced is first annotated, so that its Job starts no other.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, patch, deletecollection]
  # Why a pod is refused, or does not start.
  - apiGroups: [""]
    resources: [events]
    verbs: [list]
  # Only for a controller outside the cluster. Some versions check a websocket as get, some as both.
  - apiGroups: [""]
    resources: [pods/portforward]
    verbs: [get, create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: roost-controller
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: roost-controller
subjects:
  - kind: ServiceAccount
    name: roost-controller
