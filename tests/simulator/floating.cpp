// Floating-point instructions. The approximate ones are as exact as the host's library, and a multiplication
// is never fused with an addition.
#include <algorithm>
#include <cfenv>
#include <limits>

#include "floats.hpp"
#include "instructions.hpp"

namespace foveal::simulator {
namespace {

/// Makes zero of a float that is smaller than `limit`.
template <class Real>
Real flush(Real x, Real limit) {
  return std::abs(x) < limit ? std::copysign(Real{0}, x) : x;
}

float take_flush_limit(Instruction& in) { return in.take("ftz") ? std::numeric_limits<float>::min() : 0; }

double saturate(double x) { return x > 0 ? std::min(x, 1.0) : 0; }

Action with_rounding(const std::string& mode, Action action) {
  if (!action || mode.empty() || mode.starts_with("rn")) return action;
  const int direction = mode[1] == 'z' ? FE_TOWARDZERO : mode[1] == 'm' ? FE_DOWNWARD : FE_UPWARD;
  return [direction, action = std::move(action)](Warp& warp, Mask lanes) {
    std::fesetround(direction);
    action(warp, lanes);
    std::fesetround(FE_TONEAREST);
  };
}

/// An instruction that is `function` of operands with these `types`, which are all the instruction's.
template <class Function, class... Types>
Action real(Instruction& in, Function function, Types... types) {
  const Type type = in.type();
  const bool is_single = type.bits == 32 && !type.is_pair;
  const float limit = take_flush_limit(in);
  const bool saturates = in.take("sat");
  if (is_single && !saturates) {
    const auto apply = [=](auto... bits) {
      return Single::encode(flush<float>(function(flush(Single::decode(bits), limit)...), limit));
    };
    return lanewise(in, apply, types...);
  }
  const auto finish = [=](auto... x) { return saturates ? saturate(function(x...)) : function(x...); };
  return lanewise(
      in, [=](auto... bits) { return apply_to_floats(type, finish, bits...); }, types...);
}

Action extreme(Instruction& in) {
  const Type t = in.type();
  const auto choose = [is_max = in.name == "max", keeps_nan = in.take("NaN")](auto a, auto b) {
    if (std::isnan(a)) return keeps_nan ? a : b;
    if (std::isnan(b)) return keeps_nan ? b : a;
    return (a == b ? std::signbit(a) : a < b) == is_max ? b : a;
  };
  return real(in, choose, t, t);
}

Action arithmetic(Instruction& in) {
  const std::string& name = in.name;
  const Type t = in.type();
  in.take_any({"approx", "full"});
  if (name == "add")
    return real(
        in, [](auto a, auto b) { return a + b; }, t, t);
  if (name == "sub")
    return real(
        in, [](auto a, auto b) { return a - b; }, t, t);
  if (name == "mul")
    return real(
        in, [](auto a, auto b) { return a * b; }, t, t);
  if (name == "div")
    return real(
        in, [](auto a, auto b) { return a / b; }, t, t);
  if (name == "fma" || name == "mad")
    return real(
        in, [](auto a, auto b, auto c) { return std::fma(a, b, c); }, t, t, t);
  if (name == "min" || name == "max") return extreme(in);
  if (name == "copysign")
    return real(
        in, [](auto sign, auto x) { return std::copysign(x, sign); }, t, t);
  if (name == "neg")
    return real(
        in, [](auto x) { return -x; }, t);
  if (name == "abs")
    return real(
        in, [](auto x) { return std::abs(x); }, t);
  static const std::map<std::string, double (*)(double)> functions{
      {"rcp", [](double x) { return 1 / x; }},         {"rsqrt", [](double x) { return 1 / std::sqrt(x); }},
      {"sqrt", [](double x) { return std::sqrt(x); }}, {"ex2", [](double x) { return std::exp2(x); }},
      {"lg2", [](double x) { return std::log2(x); }},  {"tanh", [](double x) { return std::tanh(x); }},
      {"sin", [](double x) { return std::sin(x); }},   {"cos", [](double x) { return std::cos(x); }}};
  return functions.contains(name) ? real(in, functions.at(name), t) : Action{};
}

Action compare(Instruction& in) {
  const Type t = in.type();
  const std::string how = in.take_any(
      {"eq", "ne", "lt", "le", "gt", "ge", "equ", "neu", "ltu", "leu", "gtu", "geu", "num", "nan"});
  const std::string order = how.substr(0, 2);
  const u64 if_less = order == "ne" || order == "nu" || order.starts_with('l');
  const u64 if_equal = order == "eq" || order == "nu" || order == "le" || order == "ge";
  const u64 if_greater = order == "ne" || order == "nu" || order.starts_with('g');
  const u64 if_nan = how == "nan" || how.ends_with('u');
  const auto holds = [=](auto a, auto b) {
    return a < b ? if_less : a == b ? if_equal : a > b ? if_greater : if_nan;
  };
  if (t.is_pair) return {};
  if (t.bits != 32)
    return lanewise(
        in, [=](u64 a, u64 b) { return holds(decode_float(t, a), decode_float(t, b)); }, t, t);
  const float limit = take_flush_limit(in);
  return lanewise(
      in,
      [=](u64 a, u64 b) { return holds(flush(Single::decode(a), limit), flush(Single::decode(b), limit)); },
      t, t);
}

Action classify(Instruction& in) {
  const std::string what = in.take_any({"finite", "infinite", "number", "notanumber"});
  const auto test = [t = in.type(), if_nan = what == "notanumber",
                     if_infinite = what == "infinite" || what == "number",
                     if_finite = what == "finite" || what == "number"](u64 bits) {
    const double x = decode_float(t, bits);
    return std::isnan(x) ? if_nan : std::isinf(x) ? if_infinite : if_finite;
  };
  return lanewise(in, test, in.type());
}

u64 to_integer(double x, Type type) {
  if (std::isnan(x)) return type.bits == 64 ? u64{1} << 63 : 0;
  const int digits = type.bits - type.is_signed();
  const double limit = std::ldexp(1.0, digits);
  if (x >= limit) return ~u64{0} >> (64 - digits);
  if (!type.is_signed()) return x > 0 ? static_cast<u64>(x) : 0;
  return static_cast<i64>(std::max(x, -limit));
}

Action convert(Instruction& in, const std::string& rounding) {
  if (rounding == "rn" && in.take("e4m3x2") && in.take("satfinite")) {
    const auto pack = [](u64 a, u64 b) {
      return E4M3::encode(Single::decode(a)) << 8 | E4M3::encode(Single::decode(b));
    };
    return lanewise(in, pack, in.type(), in.type());
  }
  const Type to = in.type();
  const Type from = in.types.at(1);
  if (to.kind == Type::kBFloat && !rounding.empty() && rounding != "rn") return {};
  if (to.is_pair && to.kind == Type::kBFloat) {
    const auto pack = [](u64 a, u64 b) {
      return BFloat::encode(Single::decode(a)) << 16 | BFloat::encode(Single::decode(b));
    };
    return lanewise(in, pack, from, from);
  }
  if (to.is_pair) {
    const auto pack = [](u64 a, u64 b) {
      return Half::encode(Single::decode(a)) << 16 | Half::encode(Single::decode(b));
    };
    return lanewise(in, pack, from, from);
  }
  if (!from.is_float()) {
    const auto from_integer = [=](u64 a) {
      if (to.bits == 64)
        return Double::encode(from.is_signed() ? static_cast<double>(static_cast<i64>(a))
                                               : static_cast<double>(a));
      return encode_float(to,
                          from.is_signed() ? static_cast<float>(static_cast<i64>(a)) : static_cast<float>(a));
    };
    return lanewise(in, from_integer, from);
  }
  const auto from_float = [=, limit = take_flush_limit(in), saturates = in.take("sat"),
                           is_integral = rounding.ends_with('i')](u64 bits) {
    double x = flush<double>(decode_float(from, bits), limit);
    if (is_integral) x = std::nearbyint(x);
    return to.is_float() ? encode_float(to, saturates ? saturate(x) : x) : to_integer(x, to);
  };
  return lanewise(in, from_float, from);
}

}  // namespace

Action decode_floating(Instruction& in) {
  if (std::ranges::none_of(in.types, &Type::is_float)) return {};
  if (in.name == "setp") return with_predicate_logic(in, compare);
  if (in.name == "testp") return classify(in);
  const std::string rounding = in.take_any({"rn", "rz", "rm", "rp", "rni", "rzi", "rmi", "rpi"});
  return with_rounding(rounding, in.name == "cvt" ? convert(in, rounding) : arithmetic(in));
}

}  // namespace foveal::simulator
