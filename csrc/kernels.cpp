// The kernel table of one instruction set. The build names it in CRG_INSTRUCTION_SET.
#include "kernels.h"

#include "attention.h"
#include "convolution.h"
#include "delta_rule.h"
#include "experts.h"
#include "linear.h"
#include "quantised.h"
#include "rowwise.h"
#include "tower.h"

namespace crg::CRG_INSTRUCTION_SET {

const Kernel table[] = {
    {"attention", attention, attention_scratch},
    {"attention_backward", attention_backward, attention_scratch},
    {"full_attention", full_attention, full_attention_scratch},
    {"store_entries", store_entries, nullptr},
    {"linear", linear<PlainWeight>, ForwardCall<PlainWeight>::scratch_floats},
    {"linear_backward", linear_backward<PlainWeight>, BackwardCall<PlainWeight>::scratch_floats},
    {"int8_linear", linear<Int8Weight>, ForwardCall<Int8Weight>::scratch_floats},
    {"int8_linear_backward", linear_backward<Int8Weight>, BackwardCall<Int8Weight>::scratch_floats},
    {"four_bit_linear", linear<FourBitWeight>, ForwardCall<FourBitWeight>::scratch_floats},
    {"four_bit_linear_backward", linear_backward<FourBitWeight>, BackwardCall<FourBitWeight>::scratch_floats},
    {"repacked_linear", linear<RepackedWeight>, ForwardCall<RepackedWeight>::scratch_floats},
    {"repacked_linear_backward", linear_backward<RepackedWeight>, BackwardCall<RepackedWeight>::scratch_floats},
    {"rms_norm", rms_norm, nullptr},
    {"rms_norm_backward", rms_norm_backward, nullptr},
    {"rope", rope, nullptr},
    {"scale", scale, nullptr},
    {"swiglu", glu<Silu>, nullptr},
    {"swiglu_backward", glu_backward<Silu>, nullptr},
    {"geglu", glu<Gelu>, nullptr},
    {"geglu_backward", glu_backward<Gelu>, nullptr},
    {"copy_columns", copy_columns, nullptr},
    {"multiply", multiply, nullptr},
    {"multiply_backward", multiply_backward, nullptr},
    {"choose_experts", choose_experts, choose_experts_scratch},
    {"choose_experts_backward", choose_experts_backward, nullptr},
    {"expert_linear", expert_linear, expert_scratch},
    {"expert_linear_backward", expert_linear_backward, expert_scratch},
    {"convolve", convolve<false>, convolve_scratch},
    {"convolve_backward", convolve<true>, convolve_scratch},
    {"delta_rule", delta_rule, delta_rule_scratch},
    {"delta_rule_backward", delta_rule_backward, delta_rule_scratch},
    {"delta_rule_advance", delta_rule_advance, delta_rule_scratch},
    {"copy_positions", copy_positions, nullptr},
    {nullptr, nullptr, nullptr},
};

}  // namespace crg::CRG_INSTRUCTION_SET
