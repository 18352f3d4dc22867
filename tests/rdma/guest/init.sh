#!/busybox sh
# The guest's first process. It runs /command among the host's files, and then powers off.
# A failure here powers off too, and the host then prints the console.
set -eu
trap "/busybox poweroff -f" EXIT
/busybox mkdir -p /bin /dev /proc /sys /lower /changes /guest
/busybox --install -s /bin
export PATH=/bin
. /settings
mount -t devtmpfs none /dev
mount -t proc none /proc
mount -t sysfs none /sys
for module in /*.ko; do
    case $module in
        *-dummy.ko) insmod "$module" numdummies=0 ;;
        *) insmod "$module" ;;
    esac
done

# The host's files are read-only and may be cached for good. What the guest writes stays in memory.
mount -t 9p -o ro,trans=virtio,cache=loose,msize=512000 files /lower
mount -t tmpfs none /changes
mkdir /changes/files /changes/scratch
mount -t overlay -o lowerdir=/lower,upperdir=/changes/files,workdir=/changes/scratch none /guest
for folder in dev proc sys; do mount --bind /$folder /guest/$folder; done
mkdir -p /dev/pts /dev/shm
mount -t devpts none /guest/dev/pts
for folder in dev/shm run; do mount -t tmpfs none /guest/$folder; done
ln -s /proc/self/fd /dev/fd
ln -s /proc/self/fd/0 /dev/stdin
ln -s /proc/self/fd/1 /dev/stdout
ln -s /proc/self/fd/2 /dev/stderr

# The libibverbs of NIXL's wheel was built for a distribution that keeps its drivers in lib64.
mkdir -p /guest/etc/libibverbs.d /guest/usr/lib64/libibverbs
echo "driver rxe" > /guest/etc/libibverbs.d/rxe.driver
cp /provider "/guest/usr/lib64/libibverbs/$provider_name"

# Device rxeN is on interface rdmaN, and a bridge joins the interfaces as a switch would. They all
# belong to one kernel, which has to accept packets that come from its own addresses.
tool() { chroot /guest /usr/bin/env LD_LIBRARY_PATH="$tool_libraries" "$tools/$@"; }
hostname localhost
sysctl -qw net.ipv4.conf.all.accept_local=1 net.ipv4.conf.all.arp_ignore=1 \
    net.ipv6.conf.default.disable_ipv6=1
{
    echo "link set lo up"
    echo "link add switch up mtu 9000 type bridge"
    for n in $(seq 0 $((devices - 1))); do
        echo "link add rdma$n mtu 9000 type veth peer name cable$n mtu 9000"
        echo "link set cable$n master switch up"
        echo "address add 192.0.2.$((n + 1))/24 dev rdma$n"
        echo "link set rdma$n up"
    done
} | tool bin/ip -batch -
for n in $(seq 0 $((devices - 1))); do
    echo "link add rxe$n type rxe netdev rdma$n"
done | tool usr/bin/rdma -b -

port() { echo "/dev/$(basename "$(dirname "$(grep -lx "$1" /sys/class/virtio-ports/*/name)")")"; }
ulimit -l unlimited
ulimit -n 65536

# The kernel refuses a user namespace after a chroot, so the new root is moved over the old one.
# A port can be opened only once, so the output goes through a pipe.
cp /busybox /command /guest/run
cat > /guest/run/finish <<END
/run/busybox mkfifo /run/output
/run/busybox cat /run/output > $(port output) &
copier=\$!
/run/busybox sh /run/command < /dev/null > /run/output 2>&1
echo \$? > $(port status)
for process in /proc/[0-9]*; do  # what the command left running would keep the pipe open
    [ \${process#/proc/} = \$copier ] || kill -KILL \${process#/proc/} 2> /dev/null
done
wait \$copier
/run/busybox poweroff -f
END
exec switch_root /guest /run/busybox sh /run/finish
