#pragma once

// The one kernel that Roost needs, for each vendor's own compiler, which runs on the user's
// machine:
//   roost_add(float* sum, const float* left, const float* right, uint64_t count)
// Each thread takes every element that is a whole grid after its first. Denormals are kept.

namespace roost::device {

constexpr const char* add_kernel_name = "roost_add";
constexpr unsigned threads_in_block = 256;

constexpr const char* add_kernel_ptx = R"(
.version 6.0
.target sm_50
.address_size 64

.visible .entry roost_add(.param .u64 sum_at, .param .u64 left_at, .param .u64 right_at,
                          .param .u64 floats) {
  .reg .pred over;
  .reg .u32 thread, block, blocks;
  .reg .u64 sum, left, right, count, index, stride, address;
  .reg .f32 a, b;

  ld.param.u64 sum, [sum_at];
  ld.param.u64 left, [left_at];
  ld.param.u64 right, [right_at];
  ld.param.u64 count, [floats];
  mov.u32 thread, %tid.x;
  mov.u32 block, %ctaid.x;
  mov.u32 blocks, %nctaid.x;
  cvt.u64.u32 index, thread;
  mad.wide.u32 index, block, 256, index;
  mul.wide.u32 stride, blocks, 256;
next:
  setp.ge.u64 over, index, count;
  @over ret;
  mad.lo.u64 address, index, 4, left;
  ld.f32 a, [address];
  mad.lo.u64 address, index, 4, right;
  ld.f32 b, [address];
  add.rn.f32 a, a, b;
  mad.lo.u64 address, index, 4, sum;
  st.f32 [address], a;
  add.u64 index, index, stride;
  bra next;
}
)";

constexpr const char* add_kernel_hip = R"(
extern "C" __global__ void roost_add(float* sum, const float* left, const float* right,
                                     unsigned long long count) {
  for (unsigned long long index = blockIdx.x * 256ULL + threadIdx.x; index < count;
       index += gridDim.x * 256ULL) {
    sum[index] = left[index] + right[index];
  }
}
)";

}  // namespace roost::device
