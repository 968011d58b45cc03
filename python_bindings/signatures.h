// Checks a call's tensors against its kernel's signature, so that no kernel reads or writes out of bounds.
#pragma once

#include <cstring>
#include <map>
#include <string>
#include <vector>

#include "dlpack.h"

namespace crg {

enum class Accepts { floating, f32, i32, i8, u8 };

constexpr int kSequences = 8;  // Its place among the attention kernels' tensors.

struct Parameter {
  const char* name;
  const char* dims;  // A letter is one size throughout the call; a digit is itself.
  Accepts accepts = Accepts::floating;
  bool optional = false;
};

struct Signature {
  std::vector<Parameter> tensors;
  std::size_t scalars = 0;
  char part = 0, whole = 0;  // If set, `multiple * part` must be positive and divide `whole`.
  Index multiple = 1;
  bool (*fits)(const Index* sizes, const View* last_tensor) = nullptr;  // What the letters cannot say.
};

// Whether G blocks of P bytes make I columns, in blocks that the kernels can decode.
inline bool blocks_fit(const Index* sizes) {
  const Index pairs = sizes[int('P')];
  return pairs >= 16 && (pairs & (pairs - 1)) == 0 && sizes[int('I')] == 2 * sizes[int('G')] * pairs;
}

inline bool four_bit_fits(const Index* sizes, const View* offset) {
  const View &levels = offset[-6], &absmax = offset[-4], &nested_levels = offset[-3];
  const bool is_nested = nested_levels.data && offset->data && sizes[int('V')] == 256 &&
                         256 * sizes[int('Q')] >= sizes[int('O')] * sizes[int('G')];
  const bool are_rows_whole = sizes[int('G')] == 1 || levels.stride[1] == levels.shape[2];
  return blocks_fit(sizes) && sizes[int('L')] == 16 && are_rows_whole && (absmax.data || is_nested);
}

inline bool repacked_fits(const Index* sizes, const View*) {
  return blocks_fit(sizes) && sizes[int('L')] == 16 && sizes[int('W')] == 32 && sizes[int('O')] == 32 * sizes[int('M')];
}

inline bool choices_fit(const Index* sizes, const View*) { return 0 < sizes[int('K')] && sizes[int('K')] <= sizes[int('E')]; }

// The input and the output each have one vector for every choice, or one for all.
inline bool experts_fit(const Index* sizes, const View* last_tensor) {
  const auto fits = [&](char letter) { return sizes[int(letter)] == 1 || sizes[int(letter)] == sizes[int('K')]; };
  return choices_fit(sizes, last_tensor) && fits('X') && fits('Y');
}

inline bool convolution_fits(const Index* sizes, const View*) { return sizes[int('A')] && sizes[int('R')] && sizes[int('K')]; }

// What qkv has besides its values must be whole query and key heads, each for the same number of value heads.
inline bool delta_net_fits(const Index* sizes, const View*) {
  const Index heads = sizes[int('H')], pair = 2 * sizes[int('K')], rest = sizes[int('C')] - heads * sizes[int('D')];
  const bool has_keys = heads && pair && rest > 0 && rest % pair == 0 && heads % (rest / pair) == 0;
  return sizes[int('A')] && sizes[int('R')] && has_keys && sizes[int('W')] == (sizes[int('N')] < 0 ? -1 : heads * sizes[int('D')]);
}

inline const std::map<std::string, Signature>& signatures() {
  constexpr Accepts any = Accepts::floating, f32 = Accepts::f32;
  const auto attention = [](std::vector<Parameter> rest) {
    rest.insert(rest.begin(), {{"q", "BRHD"}, {"k", "BRKD"}, {"v", "BRKD"}, {"keys", "SKTD"}, {"values", "SKTD"},
                               {"kinds", "ST", Accepts::i8}, {"span", "BR2", Accepts::i32}, {"gates", "BRH2", Accepts::f32},
                               {"sequences", "B", Accepts::i32, true}});
    return Signature{rest, 3, 'K', 'H'};
  };
  using Fits = decltype(Signature::fits);
  const auto linear = [](std::vector<Parameter> weight, Fits fits = nullptr, std::size_t scalars = 0) {
    weight.insert(weight.begin(), {{"x", "NI"}, {"out", "NO"}, {"bias", "O", any, true}, {"residual", "NO", any, true}});
    return Signature{weight, scalars, 0, 0, 1, fits};
  };
  const auto linear_backward = [](std::vector<Parameter> weight, Fits fits = nullptr) {
    weight.insert(weight.begin(), {{"grad", "NO"}, {"out", "NI"}});
    return Signature{weight, 1, 0, 0, 1, fits};
  };
  static const std::vector<Parameter> plain = {{"weight", "OI"}};
  static const std::vector<Parameter> int8 = {{"levels", "OI", Accepts::i8}, {"absmax", "O", f32}};
  static const std::vector<Parameter> four_bit = {
      {"levels", "OGP", Accepts::u8}, {"code", "L", f32}, {"absmax", "OG", f32, true},
      {"nested levels", "OG", Accepts::u8, true}, {"nested code", "V", f32, true}, {"nested absmax", "Q", f32, true},
      {"offset", "1", any, true}};
  static const std::vector<Parameter> repacked = {{"levels", "MGPW", Accepts::u8}, {"code", "L", f32}, {"absmax", "GO"}};
  constexpr Accepts i32 = Accepts::i32;
  const auto convolution = [](std::vector<Parameter> rest) {
    rest.insert(rest.begin(), {{"past", "ARC"}, {"weight", "CK"}, {"bias", "C", any, true}, {"places", "N2", i32}, {"x", "NC"}});
    return Signature{rest, 1, 0, 0, 1, convolution_fits};
  };
  const auto delta_net = [](std::vector<Parameter> rest) {
    rest.insert(rest.begin(), {{"state", "AHKD", f32}, {"starts", "A", i32}, {"past_qkv", "ARC"}, {"past_a", "ARH"},
                               {"past_b", "ARH"}, {"a_log", "H"}, {"dt_bias", "H"}});
    return Signature{rest, 0, 0, 0, 1, delta_net_fits};
  };
  static const Signature glu{{{"gate", "NC"}, {"up", "NC"}, {"out", "NC"}}};
  static const Signature glu_backward{{{"grad", "NC"}, {"gate", "NC"}, {"up", "NC"}, {"d_gate", "NC"}, {"d_up", "NC"}}};
  static const std::map<std::string, Signature> all = {
      {"attention", attention({{"out", "BRHD", any, true}, {"routes", "BRH2D", f32, true}, {"stats", "BRH2", f32, true}})},
      {"attention_backward", attention({{"grad", "BRHD"}, {"routes", "BRH2D", f32}, {"stats", "BRH2", f32},
                                        {"effects", "BRH2", f32}, {"dq", "BRHD"}, {"dk", "BRKD"}, {"dv", "BRKD"}})},
      {"full_attention", {{{"q", "AHQD"}, {"k", "AHID"}, {"v", "AHID"}, {"out", "AHQD"}}, 1}},
      {"store_entries", {{{"k", "NKD"}, {"v", "NKD"}, {"keys", "AKTD"}, {"values", "AKTD"},
                          {"seats", "N", Accepts::i32}, {"positions", "N", Accepts::i32}}}},
      {"linear", linear(plain)},
      {"linear_backward", linear_backward(plain)},
      {"int8_linear", linear(int8, nullptr, 1)},
      {"int8_linear_backward", linear_backward(int8)},
      {"four_bit_linear", linear(four_bit, four_bit_fits, 1)},
      {"four_bit_linear_backward", linear_backward(four_bit, four_bit_fits)},
      {"repacked_linear", linear(repacked, repacked_fits)},
      {"repacked_linear_backward", linear_backward(repacked, repacked_fits)},
      {"rms_norm", {{{"x", "NC"}, {"weight", "W"}, {"out", "NC"}}, 2, 'W', 'C'}},
      {"rms_norm_backward", {{{"x", "NC"}, {"weight", "W"}, {"out", "NC"}, {"grad", "NC"}}, 3, 'W', 'C'}},
      {"rope", {{{"x", "NGC"}, {"cos", "NW"}, {"sin", "NW"}}, 1, 'W', 'C', 2}},
      {"copy_columns", {{{"x", "NGW"}, {"out", "NGV"}}, 2}},
      {"multiply", {{{"gate", "NG"}, {"x", "NC"}, {"out", "NC"}}, 1, 'G', 'C'}},
      {"multiply_backward", {{{"grad", "NC"}, {"gate", "NG"}, {"x", "NC"}, {"d_gate", "NG"}, {"dx", "NC"}}, 1, 'G', 'C'}},
      {"scale", {{{"x", "NC"}, {"out", "NC"}}, 2}},
      {"swiglu", glu},
      {"swiglu_backward", glu_backward},
      {"geglu", glu},
      {"geglu_backward", glu_backward},
      {"choose_experts", {{{"scores", "NE"}, {"scales", "E", any, true}, {"chosen", "NK", i32}, {"weights", "NK"}}, 0, 0, 0, 1, choices_fit}},
      {"choose_experts_backward",
       {{{"grad", "NK"}, {"scores", "NE"}, {"scales", "E", any, true}, {"chosen", "NK", i32}, {"out", "NE"}}, 0, 0, 0, 1, choices_fit}},
      {"expert_linear", {{{"x", "NXI"}, {"weight", "EOI"}, {"chosen", "NK", i32}, {"out", "NYO"}}, 0, 0, 0, 1, experts_fit}},
      {"expert_linear_backward", {{{"grad", "NYO"}, {"weight", "EOI"}, {"chosen", "NK", i32}, {"out", "NXI"}}, 1, 0, 0, 1, experts_fit}},
      {"convolve", convolution({{"out", "NC"}})},
      {"convolve_backward", convolution({{"out", "NC"}, {"grad", "NC"}})},
      {"delta_rule", delta_net({{"places", "N2", i32}, {"qkv", "NC"}, {"a", "NH"}, {"b", "NH"}, {"out", "NW"}})},
      {"delta_rule_backward", delta_net({{"places", "N2", i32}, {"qkv", "NC"}, {"a", "NH"}, {"b", "NH"}, {"grad", "NW"},
                                         {"d_qkv", "NC"}, {"d_a", "NH"}, {"d_b", "NH"}})},
      {"delta_rule_advance", delta_net({{"ends", "A", i32}})},
      {"copy_positions", {{{"positions", "A", i32}, {"out", "A", i32}}}},
  };
  return all;
}

inline bool accepted(Dtype dtype, Accepts accepts) {
  switch (accepts) {
    case Accepts::f32: return dtype == Dtype::f32;
    case Accepts::i32: return dtype == Dtype::i32;
    case Accepts::i8: return dtype == Dtype::i8;
    case Accepts::u8: return dtype == Dtype::u8;
    default: return dtype == Dtype::f32 || dtype == Dtype::f16 || dtype == Dtype::bf16;
  }
}

// Throws std::invalid_argument, naming the tensor at fault.
inline Arguments checked(const std::string& kernel, const pybind11::list& capsules, const pybind11::tuple& scalars) {
  const auto found = signatures().find(kernel);
  if (found == signatures().end()) throw std::invalid_argument("there is no kernel " + kernel);
  const Signature& signature = found->second;
  if (capsules.size() != signature.tensors.size() || scalars.size() != signature.scalars) {
    throw std::invalid_argument(kernel + ": wrong number of arguments");
  }
  Arguments arguments;
  Index sizes['Z' + 1];
  for (int c = '0'; c <= 'Z'; ++c) sizes[c] = c <= '9' ? c - '0' : -1;
  for (std::size_t i = 0; i < signature.tensors.size(); ++i) {
    const Parameter& parameter = signature.tensors[i];
    if (parameter.optional && capsules[i].is_none()) continue;
    try {
      const int dims = int(std::strlen(parameter.dims));
      const View& view = arguments.tensors[i] = view_of(capsules[i], dims);
      if (!accepted(view.dtype, parameter.accepts)) throw std::invalid_argument("has the wrong dtype");
      for (int d = 0; d < dims; ++d) {
        Index& size = sizes[int(parameter.dims[d])];
        if (size < 0) size = view.shape[d];
        if (size != view.shape[d]) {
          throw std::invalid_argument("must have size " + std::to_string(size) + " in dimension " + std::to_string(d));
        }
      }
    } catch (const std::invalid_argument& error) {
      throw std::invalid_argument(kernel + ": " + parameter.name + " " + error.what());
    }
  }
  if (sizes[int('D')] == 0 || sizes[int('I')] == 0 || sizes[int('O')] == 0) {
    throw std::invalid_argument(kernel + ": heads and weights cannot be empty");
  }
  const Index batch = sizes[int('B')], cached = sizes[int('S')];
  if (cached != batch && (cached == 0 || !arguments.tensors[kSequences].data)) {
    throw std::invalid_argument(kernel + ": keys must have size " + std::to_string(batch) + " in dimension 0");
  }
  if (signature.part) {
    const Index part = sizes[int(signature.part)] * signature.multiple, whole = sizes[int(signature.whole)];
    if (part == 0 || whole == 0 || whole % part) {
      throw std::invalid_argument(kernel + ": " + std::to_string(whole) + " is not a multiple of " + std::to_string(part));
    }
  }
  if (signature.fits && !signature.fits(sizes, arguments.tensors + signature.tensors.size() - 1)) {
    throw std::invalid_argument(kernel + ": the tensors do not fit together");
  }
  for (std::size_t i = 0; i < signature.scalars; ++i) arguments.scalars[i] = scalars[i].cast<double>();
  return arguments;
}

}  // namespace crg
