#pragma once

// The kernels that Roost needs, for each vendor's own compiler, which runs on the user's machine:
//   roost_add(float* sum, const float* left, const float* right, uint64_t count)
// and roost_add_doubles likewise. Each thread takes every element that is a whole grid after its
// first. Denormals are kept.

namespace roost::device {

constexpr const char* add_kernel_name = "roost_add";
constexpr const char* add_doubles_kernel_name = "roost_add_doubles";
constexpr unsigned threads_in_block = 256;

// clang-format off
#define ROOST_ADD_IN_PTX(name, type, size)                                       \
  ".visible .entry " name "(.param .u64 sum_at, .param .u64 left_at,\n"          \
  "                         .param .u64 right_at, .param .u64 elements) {\n"     \
  "  .reg .pred over;\n"                                                         \
  "  .reg .u32 thread, block, blocks;\n"                                         \
  "  .reg .u64 sum, left, right, count, index, stride, address;\n"               \
  "  .reg ." type " a, b;\n"                                                     \
  "  ld.param.u64 sum, [sum_at];\n"                                              \
  "  ld.param.u64 left, [left_at];\n"                                            \
  "  ld.param.u64 right, [right_at];\n"                                          \
  "  ld.param.u64 count, [elements];\n"                                          \
  "  mov.u32 thread, %tid.x;\n"                                                  \
  "  mov.u32 block, %ctaid.x;\n"                                                 \
  "  mov.u32 blocks, %nctaid.x;\n"                                               \
  "  cvt.u64.u32 index, thread;\n"                                               \
  "  mad.wide.u32 index, block, 256, index;\n"                                   \
  "  mul.wide.u32 stride, blocks, 256;\n"                                        \
  "next:\n"                                                                      \
  "  setp.ge.u64 over, index, count;\n"                                          \
  "  @over ret;\n"                                                               \
  "  mad.lo.u64 address, index, " size ", left;\n"                               \
  "  ld." type " a, [address];\n"                                                \
  "  mad.lo.u64 address, index, " size ", right;\n"                              \
  "  ld." type " b, [address];\n"                                                \
  "  add.rn." type " a, a, b;\n"                                                 \
  "  mad.lo.u64 address, index, " size ", sum;\n"                                \
  "  st." type " [address], a;\n"                                                \
  "  add.u64 index, index, stride;\n"                                            \
  "  bra next;\n"                                                                \
  "}\n"

constexpr const char* add_kernel_ptx =
    ".version 6.0\n"
    ".target sm_50\n"
    ".address_size 64\n"
    ROOST_ADD_IN_PTX("roost_add", "f32", "4")
    ROOST_ADD_IN_PTX("roost_add_doubles", "f64", "8");
// clang-format on

#undef ROOST_ADD_IN_PTX

constexpr const char* add_kernel_hip = R"(
template <typename T>
__device__ void add(T* sum, const T* left, const T* right, unsigned long long count) {
  for (unsigned long long index = blockIdx.x * 256ULL + threadIdx.x; index < count;
       index += gridDim.x * 256ULL) {
    sum[index] = left[index] + right[index];
  }
}

extern "C" __global__ void roost_add(float* sum, const float* left, const float* right,
                                     unsigned long long count) {
  add(sum, left, right, count);
}

extern "C" __global__ void roost_add_doubles(double* sum, const double* left, const double* right,
                                             unsigned long long count) {
  add(sum, left, right, count);
}
)";

}  // namespace roost::device
