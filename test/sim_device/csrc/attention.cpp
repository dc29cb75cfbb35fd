// Makes scaled_dot_product_attention choose the CPU's fused kernel wherever the CPU would. Without
// this, an unknown device gets the composite form, which saves the whole matrix of weights.
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_fused_sdp_choice_native.h>

namespace at::native {

REGISTER_PRIVATEUSE1_DISPATCH(_fused_sdp_choice_stub, &_fused_sdp_choice_cpp);

}  // namespace at::native
