#!/bin/bash
# usage, as root, after install-kubernetes.sh: kubernetes.sh COMMAND...
#
# Runs the command beside a real Kubernetes of one node: etcd, the control plane, kubelet,
# containerd and runc, in private namespaces with no route out. The command is placed like a laptop:
# it has kubectl and an administrator's KUBECONFIG, and reaches the API server but no pod.
#
# The only image is localhost/bare:1, which has busybox in /box and expects a /usr to be mounted.
# Pods in a namespace named ipv6* have only an IPv6 address. There is no DNS and no Service, and
# since no cgroup is changed, limits count for scheduling but are not enforced.
set -euo pipefail

if [ -z "${RIG:-}" ]; then
  : "${1:?usage: kubernetes.sh COMMAND...}"
  programs=$(dirname "$(realpath "$0")")/../../build/kubernetes/bin
  [ -x "$programs/kubelet" ] || { echo "Run tests/cluster/install-kubernetes.sh first." >&2; exit 1; }
  RIG=$(mktemp -d /tmp/roost-k8s.XXXX)
  trap 'rm -rf "$RIG"' EXIT
  RIG=$RIG PATH=$PATH:$(realpath "$programs") timeout --foreground -s KILL "${RIG_SECONDS:-900}" \
    unshare --net --mount --pid --uts --ipc --fork --mount-proc --kill-child bash "$0" "$@"
  exit
fi

NODE=10.77.0.1
export KUBECONFIG=$RIG/kubeconfig KUBECACHEDIR=$RIG/cache
unset {http,https,all}_proxy {HTTP,HTTPS,ALL}_PROXY KUBERNETES_SERVICE_HOST

await() {
  for _ in $(seq 600); do
    "$@" >/dev/null 2>&1 && return
    sleep 0.2
  done
  echo "gave up waiting for: $*" >&2
  tail -n 6 "$RIG"/*.log | cut -c 1-400 >&2
  return 1
}

isolate() {
  for folder in /run /var/lib /var/log; do mount -t tmpfs tmpfs $folder; done
  for cgroup in $(findmnt -rn -t cgroup,cgroup2 -o TARGET); do mount -o remount,bind,ro "$cgroup"; done
  # The kubelet would change these for the whole machine, so it gets copies that suit it.
  for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1; do
    copy=/run/$(basename "${setting%=*}")
    echo "${setting#*=}" >"$copy"
    mount --bind "$copy" "/proc/sys/${setting%=*}"
  done
  printf '127.0.0.1 localhost\n::1 localhost\n%s node1\n' $NODE >hosts
  echo 'nameserver 127.0.0.1' >resolv.conf
  mount --bind hosts /etc/hosts
  mount --bind resolv.conf /etc/resolv.conf
  mount --make-rshared /
  hostname node1

  echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad
  ip link set lo up
  ip netns add laptop
  ip link add eth0 type veth peer name eth0 netns laptop
  ip address add $NODE/24 dev eth0
  ip link set eth0 up
  ip -n laptop address add 10.77.0.2/24 dev eth0
  ip -n laptop link set eth0 up
  ip -n laptop link set lo up
}

start_api_server() {
  openssl req -x509 -newkey rsa:2048 -nodes -keyout tls.key -out tls.crt -days 2 -subj /CN=rig \
    -addext "subjectAltName=IP:$NODE" 2>/dev/null
  local token
  token=$(openssl rand -hex 16)
  echo "$token,admin,admin,system:masters" >tokens.csv
  cat >kubeconfig <<END
{"apiVersion": "v1", "kind": "Config", "current-context": "rig",
 "contexts": [{"name": "rig", "context": {"cluster": "rig", "user": "admin"}}],
 "clusters": [{"name": "rig", "cluster": {"server": "https://$NODE:6443", "certificate-authority": "$RIG/tls.crt"}}],
 "users": [{"name": "admin", "user": {"token": "$token"}}]}
END
  etcd --data-dir /run/etcd --listen-client-urls http://127.0.0.1:2379 \
    --advertise-client-urls http://127.0.0.1:2379 --listen-peer-urls http://127.0.0.1:2380 &>etcd.log &
  kube-apiserver --etcd-servers=http://127.0.0.1:2379 --advertise-address=$NODE --cert-dir="$RIG" \
    --tls-cert-file=tls.crt --tls-private-key-file=tls.key --token-auth-file=tokens.csv \
    --authorization-mode=RBAC --enable-admission-plugins=OwnerReferencesPermissionEnforcement \
    --service-cluster-ip-range=10.79.0.0/24 --service-account-issuer=rig \
    --service-account-key-file=tls.key --service-account-signing-key-file=tls.key \
    --kubelet-preferred-address-types=InternalIP &>apiserver.log &
}

start_containerd() {
  mkdir cni plugins
  ln -s /usr/lib/cni/{bridge,loopback} plugins
  cat >cni/pods.conflist <<END
{"cniVersion": "1.0.0", "name": "pods",
 "plugins": [{"type": "bridge", "bridge": "cni0", "isGateway": true, "ipam": {"type": "addresses"}}]}
END
  cat >plugins/addresses <<END
#!/bin/sh
case \$CNI_ARGS in
  *K8S_POD_NAMESPACE=ipv6*) range='"subnet": "fd00:78::/64"' ;;
  *) range='"subnet": "10.78.0.0/16", "routes": [{"dst": "$NODE/32"}]' ;;
esac
echo "{\"cniVersion\": \"1.0.0\", \"name\": \"pods\", \"ipam\": {\$range}}" | /usr/lib/cni/host-local
END
  printf '#!/bin/sh\nexec runc --rootless=true "$@"\n' >runc-without-cgroups
  chmod +x plugins/addresses runc-without-cgroups
  cat >containerd.toml <<END
version = 2
root = "$RIG/containerd"
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs", "io.containerd.snapshotter.v1.zfs"]
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "localhost/bare:1"
  disable_cgroup = true
  disable_apparmor = true
  restrict_oom_score_adj = true
  cni = { bin_dir = "$RIG/plugins", conf_dir = "$RIG/cni" }
  [plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
    runtime_type = "io.containerd.runc.v2"
    options = { BinaryName = "$RIG/runc-without-cgroups" }
END
  containerd -c containerd.toml &>containerd.log &
  await ctr version
}

import_image() {
  mkdir -p image/{box,etc,usr,tmp,home/user}
  chmod 1777 image/tmp
  chown 1000:1000 image/home/user
  cp /bin/busybox image/box
  for name in bin lib lib64; do ln -s usr/$name image/$name; done
  printf 'root:x:0:0::/:\nuser:x:1000:1000::/home/user:\n' >image/etc/passwd
  tar -C image -cf layer.tar .
  cat >config.json <<END
{"architecture": "$(dpkg --print-architecture)", "os": "linux",
 "config": {"Entrypoint": ["/box/busybox", "sleep", "86400"], "Env": ["PATH=/usr/bin"],
            "User": "1000:1000", "WorkingDir": "/home/user"},
 "rootfs": {"type": "layers", "diff_ids": ["sha256:$(sha256sum <layer.tar | cut -c 1-64)"]}}
END
  echo '[{"Config": "config.json", "RepoTags": ["localhost/bare:1"], "Layers": ["layer.tar"]}]' >manifest.json
  tar -cf - manifest.json config.json layer.tar | ctr -n k8s.io images import - >/dev/null
}

start_node() {
  await kubectl get --raw /readyz
  kube-controller-manager --kubeconfig=kubeconfig --leader-elect=false --secure-port=0 \
    --service-account-private-key-file=tls.key --root-ca-file=tls.crt \
    --flex-volume-plugin-dir="$RIG/flex" &>controller.log &
  kube-scheduler --kubeconfig=kubeconfig --leader-elect=false --secure-port=0 &>scheduler.log &
  cat >kubelet.yaml <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
cgroupsPerQOS: false
enforceNodeAllocatable: []
failCgroupV1: false
failSwapOn: false
protectKernelDefaults: true
oomScoreAdj: 0
makeIPTablesUtilChains: false
imageGCHighThresholdPercent: 100
evictionHard: {memory.available: 10Mi}
resolvConf: $RIG/resolv.conf
volumePluginDir: $RIG/flex
END
  kubelet --config=kubelet.yaml --kubeconfig=kubeconfig --node-ip=$NODE &>kubelet.log &
  await kubectl get serviceaccount default
  await kubectl wait --for=condition=Ready node/node1 --timeout=0
}

pushd "$RIG" >/dev/null
mask=$(umask)
umask 022
isolate
start_api_server
start_containerd
import_image
start_node
umask "$mask"
popd >/dev/null
unset RIG
nsenter --net=/run/netns/laptop "$@"
