#!/bin/bash
# Installs what slurm.sh needs, on Debian and as root, and leaves no daemon running.
set -euo pipefail

packages=(slurmctld slurmd slurm-client munge iproute2)
installed=$(dpkg-query --show --showformat '${db:Status-Status}\n' "${packages[@]}" 2>/dev/null |
  grep -cx installed || true)
[ "$installed" = "${#packages[@]}" ] && exit

# Debian starts a daemon when it installs it, unless this program forbids that.
policy=/usr/sbin/policy-rc.d
if [ ! -e $policy ]; then
  trap 'rm -f $policy' EXIT
  printf '#!/bin/sh\nexit 101\n' >$policy
  chmod +x $policy
fi

export DEBIAN_FRONTEND=noninteractive
apt=(apt-get -qq -o DPkg::Lock::Timeout=300)
"${apt[@]}" update
"${apt[@]}" install --no-install-recommends "${packages[@]}" >/dev/null
