#!/usr/bin/env bash
# Makes GCC 16 and CMake 4.4 the defaults of a Debian 12 container. Requires root and micromamba.
set -euo pipefail

apt-get update
apt-get install --yes --no-install-recommends ca-certificates libc6-dev

# --no-deps omits conda's sysroot, so that GCC builds against Debian's glibc.
micromamba create --yes --prefix /opt/gcc --channel conda-forge --no-deps \
  {gcc_impl,gxx_impl,libgcc-devel,libstdcxx-devel}_linux-64=16 {libgcc,libstdcxx,libsanitizer}=16 \
  {binutils_impl,ld_impl}_linux-64
micromamba create --yes --prefix /opt/cmake --channel conda-forge cmake=4.4

for tool in cc c++ gcc g++; do
  printf '#!/bin/sh\nexec /opt/gcc/bin/x86_64-conda-linux-gnu-%s --sysroot=/ "$@"\n' "$tool" \
    >"/usr/local/bin/$tool"
  chmod +x "/usr/local/bin/$tool"
done
for tool in ar ranlib strip; do
  ln --symbolic --force "/opt/gcc/bin/x86_64-conda-linux-gnu-$tool" "/usr/local/bin/$tool"
done
ln --symbolic --force /opt/cmake/bin/{cmake,ctest} /usr/local/bin/

# The 00- prefix sorts first, so that programs load this libstdc++ instead of Debian's.
echo /opt/gcc/lib >/etc/ld.so.conf.d/00-gcc.conf
ldconfig
