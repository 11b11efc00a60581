"""The syntax in which CUDA, OpenCL C and GLSL ES differ, as format strings for the kernel builder."""

from collections.abc import Mapping
from typing import NamedTuple

from patchfold.codegen.values import BOOL, F32, F64, I32, I64, U32, U64, Kind

ENTRY = "patchfold_kernel"

TYPE_NAMES = {BOOL: "bool", I32: "int", U32: "uint", I64: "int64", U64: "uint64", F32: "float", F64: "double"}
# What is loaded or stored at once, by its size in bytes.
UNIT_NAMES = {1: "uchar", 2: "ushort", 4: "uint", 8: "uint2", 16: "uint4"}


class Dialect(NamedTuple):
    """Format strings; the kernel's name is `ENTRY`."""

    prelude: str
    kernel: str  # {entry}, {attributes}, {block}, {least_blocks}, {buffers}, {index}, {count}, {body}
    buffer: str  # {name}, {const}, {binding}
    thread: str  # {index}
    bitcasts: Mapping[tuple[Kind, Kind], str]
    vector: str
    functions: Mapping[str, str]
    cast: str = "({type}){value}"
    streaming_store: str = "{place} = {value};"
    unroll: str = "#pragma unroll {rounds}"
    declaration: str = ""  # inside the kernel, for each buffer
    address_space: str = ""  # of a pointer into a buffer
    table_space: str = ""  # of a constant array beside the kernel
    shared_space: str = ""  # of a pointer into a block's shared memory
    shared: str = ""  # declares {name}, of {count} of {unit} for a block
    fetch: str = ""  # starts to copy 16 bytes from {memory} to {tile}, if that needs no registers
    fetched: str = ""  # waits for this thread's copies
    read_ahead: str = ""  # starts to bring {size} bytes from about {memory} into the L2 cache
    block_number: str = ""
    lane: str = ""  # a thread's index within its block
    barrier: str = ""
    whole_block: str = ""  # before a kernel that needs exactly {block} threads together


CUDA = Dialect(
    prelude="""\
typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned int uint;
typedef long long int64;
typedef unsigned long long uint64;
static __device__ float half_to_float(uint bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((ushort)bits));
  return value;
}
static __device__ uint float_to_half(float value) {
  ushort bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}
// As a predicated instruction. A conditional expression often costs a second one.
static __device__ float fma_if(bool condition, float left, float right, float sum) {
  asm("{ .reg .pred p; setp.ne.u32 p, %3, 0; @p fma.rn.f32 %0, %1, %2, %0; }"
      : "+f"(sum) : "f"(left), "f"(right), "r"((uint)condition));
  return sum;
}
static __device__ float quick_exp(float value) {
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(value) : "f"(value * 1.44269504f));
  return value;
}
#if __CUDA_ARCH__ >= 800
static __device__ float at_most(float value, float limit) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(limit));
  return value;
}
static __device__ uint bfloat16_pair(float low, float high) {
  uint bits;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}
static __device__ void fetch(uint4* tile, const uint4* memory) {
  uint place = (uint)__cvta_generic_to_shared(tile);
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" : : "r"(place), "l"(memory) : "memory");
}
static __device__ void fetched() { asm volatile("cp.async.wait_all;" : : : "memory"); }
#else
static __device__ float at_most(float value, float limit) { return value > limit ? limit : value; }
static __device__ uint bfloat16_bits(float value) {
  uint bits = __float_as_uint(value);
  return value == value ? (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 : 0x7FFF;
}
static __device__ uint bfloat16_pair(float low, float high) {
  return bfloat16_bits(low) | bfloat16_bits(high) << 16;
}
static __device__ void fetch(uint4* tile, const uint4* memory) { *tile = *memory; }
static __device__ void fetched() {}
#endif
static __device__ void read_ahead(const char* memory, uint size) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" : : "l"((uint64)memory & ~15ull), "r"(size));
#endif
}
// A kernel may be launched while the one before it still runs, so it first waits for that one's writes.
// This is always true. The clock hides that from the compiler, which could otherwise load before the wait.
static __device__ bool waited_for_inputs() {
  uint64 ticks = 0;
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait; mov.u64 %0, %%clock64;" : "=l"(ticks) : : "memory");
#endif
  return ticks != ~0ull;
}
""",
    kernel="""\
struct Late {{ {index} at[{count}]; }};
extern "C" __global__ void __launch_bounds__({block}, {least_blocks}) {entry}({buffers}const Late late) {{
  if (!waited_for_inputs()) return;
{body}
}}
""",
    buffer="{const}char* __restrict__ {name}, ",
    thread="({index})blockIdx.x * {block} + threadIdx.x",
    bitcasts={
        (U32, F32): "__uint_as_float({})",
        (F32, U32): "__float_as_uint({})",
        (U64, F64): "__longlong_as_double((int64){})",
        (F64, U64): "(uint64)__double_as_longlong({})",
    },
    vector="make_{unit}({words})",
    streaming_store="__stcs(&{place}, {value});",
    functions={
        "rint": "rint({})",
        "mul_hi": "__umulhi({}, {})",
        "popcount": "__popc({})",
        "exp": "quick_exp({})",
        "at_most": "at_most({}, {})",
        "fma_if": "fma_if({}, {}, {}, {})",
        "bfloat16_pair": "bfloat16_pair({}, {})",
    },
    table_space="static __device__ const",
    shared="__shared__ {unit} {name}[{count}];",
    fetch="fetch(&{tile}, &{memory});",
    fetched="fetched();",
    read_ahead="read_ahead({memory}, {size});",
    block_number="blockIdx.x",
    lane="threadIdx.x",
    barrier="__syncthreads();",
)

OPENCL = Dialect(
    prelude="""\
#pragma OPENCL FP_CONTRACT OFF
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif
typedef long int64;
typedef ulong uint64;
float half_to_float(uint bits) {
  ushort stored = (ushort)bits;
  return vload_half(0, (const half*)&stored);
}
uint float_to_half(float value) {
  ushort stored;
  vstore_half_rte(value, 0, (half*)&stored);
  return stored;
}
""",
    kernel="""\
typedef struct {{ {index} at[{count}]; }} Late;
__kernel {attributes}void {entry}({buffers}const Late late) {{
{body}
}}
""",
    buffer="__global {const}char* restrict {name}, long {name}_origin, ",
    declaration="{name} += {name}_origin;",
    thread="({index})get_global_id(0)",
    bitcasts={
        (U32, F32): "as_float({})",
        (F32, U32): "as_uint({})",
        (U64, F64): "as_double({})",
        (F64, U64): "as_ulong({})",
    },
    vector="({unit})({words})",
    functions={"rint": "rint({})", "mul_hi": "mul_hi({}, {})", "popcount": "popcount({})", "exp": "exp({})"},
    address_space="__global ",
    table_space="__constant",
    shared_space="__local ",
    shared="__local {unit} {name}[{count}];",
    block_number="get_group_id(0)",
    lane="get_local_id(0)",
    barrier="barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);",  # `accumulate` reads the result.
    whole_block="__attribute__((reqd_work_group_size({block}, 1, 1))) ",
)

GLSL = Dialect(
    prelude="""\
#version 310 es
#extension GL_EXT_gpu_shader5 : enable
#ifndef GL_EXT_gpu_shader5
#define precise
#endif
#define uint2 uvec2
#define uint4 uvec4
precision highp float;
precision highp int;
float half_to_float(uint bits) { return unpackHalf2x16(bits).x; }
uint mul_hi(uint left, uint right) {
  uint high, low;
  umulExtended(left, right, high, low);
  return high;
}
""",
    kernel="""\
layout(local_size_x = {block}) in;
struct Late {{ {index} at[{count}]; }};
uniform Late late;
uniform int first_thread;
{buffers}void main() {{
{body}
}}
""",
    buffer="""\
layout(std430, binding = {binding}) restrict {readonly}buffer {name}_block {{ {unit} {name}[]; }};
uniform int {name}_origin;
#define {name}_word(at) {word}
""",
    thread="first_thread + int(gl_GlobalInvocationID.x)",
    cast="{type}({value})",
    bitcasts={(U32, F32): "uintBitsToFloat({})", (F32, U32): "floatBitsToUint({})"},
    vector="{unit}({words})",
    functions={"rint": "roundEven({})", "mul_hi": "mul_hi({}, {})"},
    unroll="",
)
