// The kernel table of one instruction set. The build names it in CRG_INSTRUCTION_SET.
#include "kernels.h"

#include "attention.h"
#include "linear.h"
#include "rowwise.h"

namespace crg::CRG_INSTRUCTION_SET {

const Kernel table[] = {
    {"attention", attention, attention_scratch},
    {"attention_backward", attention_backward, attention_scratch},
    {"linear", linear, linear_scratch},
    {"linear_backward", linear_backward, linear_scratch},
    {"rms_norm", rms_norm, nullptr},
    {"rms_norm_backward", rms_norm_backward, nullptr},
    {"rope", rope, nullptr},
    {"scale", scale, nullptr},
    {"swiglu", glu<Silu>, nullptr},
    {"swiglu_backward", glu_backward<Silu>, nullptr},
    {"geglu", glu<Gelu>, nullptr},
    {"geglu_backward", glu_backward<Gelu>, nullptr},
    {nullptr, nullptr, nullptr},
};

}  // namespace crg::CRG_INSTRUCTION_SET
