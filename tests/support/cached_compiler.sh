#!/usr/bin/env bash
# cached_compiler.sh COMPILER ARGUMENTS...
# imbrex.jit compiles and links in one command, which ccache does not cache. This takes the two apart. The command has
# only relative paths, so one checkout's objects serve the next.
compiler=$1
shift
[[ " $* " == *" module.cpp "* && " $* " == *" -shared "* ]] || exec "$compiler" "$@"

compile=() link=()
while (($#)); do
  case $1 in
    module.cpp) compile+=("$1") link+=(module.o) ;;
    -shared | -[lL]* | -Wl,*) link+=("$1") ;;
    -o) link+=("$1" "$2") && shift ;;
    -MF) compile+=("$1" "$2") && shift ;;
    -MMD) compile+=(-MD) ;; # system headers too, which ccache then checks
    -x=cu) compile+=(-x cu) ;;
    *) compile+=("$1") link+=("$1") ;;
  esac
  shift
done

# By the bytes of each file that was read, though it has only just been written.
export CCACHE_DEPEND=1 CCACHE_SLOPPINESS=include_file_mtime,include_file_ctime
unset CCACHE_BASEDIR
ccache "$compiler" "${compile[@]}" -c -o module.o && exec "$compiler" "${link[@]}"
