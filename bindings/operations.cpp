// Gives Python every operation through its description: see ops/fields.hpp.
#include <tvm/ffi/container/array.h>

#include <algorithm>
#include <map>
#include <string>
#include <vector>

#include "call.hpp"
#include "foveal/error.hpp"
#include "ops/fields.hpp"

// Each name is that of a FOVEAL_ENTRY beside its operation.
// clang-format off
#define FOVEAL_FOR_EACH_ENTRY(X) \
  X(flash_attention_forward) \
  X(flash_attention_backward) \
  X(cached_attention) \
  X(step_cache) \
  X(variant_attention_forward) \
  X(variant_attention_backward) \
  X(plan_mask_cells) \
  X(plan_mask_bits) \
  X(expand_mask) \
  X(count_mask_pairs) \
  X(mla_attention_forward) \
  X(mla_attention_backward) \
  X(sparse_attention_forward) \
  X(sparse_attention_backward) \
  X(causal_ranges) \
  X(indexer_topk) \
  X(indexer_block_topk) \
  X(indexer_target) \
  X(indexer_loss_forward) \
  X(indexer_loss_backward) \
  X(round_rows) \
  X(matmul) \
  X(merge_attention) \
  X(norm_rope_forward) \
  X(norm_rope_backward) \
  X(rope_table) \
  X(loss_weights) \
  X(entry_ranges) \
  X(compressor_forward) \
  X(compressor_backward) \
  X(absorbed_attention_forward) \
  X(absorbed_attention_backward) \
  X(expanded_attention_forward) \
  X(expanded_attention_backward) \
  X(mixed_attention_forward) \
  X(mixed_attention_backward) \
  X(mla_indexer_target) \
  X(target_loss_forward) \
  X(target_loss_backward) \
  X(dense_loss_forward) \
  X(dense_loss_backward) \
  X(csa_attention_forward) \
  X(csa_attention_backward)
// clang-format on

namespace foveal::entries {
#define FOVEAL_DECLARE(name) void name(ops::Caller& caller);
FOVEAL_FOR_EACH_ENTRY(FOVEAL_DECLARE)
}  // namespace foveal::entries

namespace foveal::bindings {
namespace {

using Entry = void (*)(ops::Caller&);

Entry find_entry(const std::string& name) {
#define FOVEAL_NAME(name) {#name, entries::name},
  static const std::map<std::string, Entry> kEntries{FOVEAL_FOR_EACH_ENTRY(FOVEAL_NAME)};
  const auto found = kEntries.find(name);
  if (found == kEntries.end()) throw ValueError("foveal's library has no operation named " + name);
  return found->second;
}

/// Lists the fields of an operation, each as [name, type in PyTorch's notation, is written, default].
class Lister final : public ops::Caller {
 public:
  std::optional<Context> context() override { return std::nullopt; }

  std::vector<const char*> names;
  ffi::Array<ffi::Array<ffi::Any>> rows;

 private:
  using Typed = std::pair<std::string, ffi::Any>;

  Typed typed(const TensorView& /*tensor*/) const { return {in_group_ ? "Tensor?" : "Tensor", {}}; }
  static Typed typed(const std::optional<TensorView>& /*tensor*/) { return {"Tensor?", {}}; }
  static Typed typed(bool value) { return {"bool", value}; }
  static Typed typed(std::int64_t value) { return {"SymInt", value}; }
  static Typed typed(double value) { return {"float", value}; }
  static Typed typed(const std::string& value) { return {"str", '"' + value + '"'}; }
  template <class T>
  static Typed typed(const std::optional<T>& value) {
    return {typed(T{}).first + "?", value ? ffi::Any(*value) : ffi::Any()};
  }

  void visit(const ops::Field& field) override {
    const auto [type, value] =
        std::visit([this](const auto* member) { return this->typed(*member); }, field.value);
    names.push_back(field.name);
    rows.push_back({field.name, type, field.written, value});
  }
  void begin_group() override { in_group_ = true; }
  bool end_group(const char* /*requirement*/) override { return in_group_ = false; }

  bool in_group_ = false;
};

/// Where a field is among the arguments of a call. One that is not among them keeps its default.
struct Place {
  std::string_view name;
  std::optional<int> position;
};

/// Fills the fields of an operation from one call.
class Reader final : public ops::Caller {
 public:
  Reader(ffi::PackedArgs arguments, const std::vector<Place>& places)
      : call_(arguments), last_(arguments.size() - 1), places_(places) {}

  std::optional<Context> context() override {
    call_.seek(last_);
    return call_.context();
  }

 private:
  void visit(const ops::Field& field) override {
    if (next_ == places_.size() || places_[next_].name != field.name) {
      throw RuntimeError(std::string("a description must present ") + field.name +
                         " on every run or on none");
    }
    if (const std::optional<int> position = places_[next_++].position) {
      call_.seek(*position);
      std::visit([&](auto* member) { this->fill(field.name, *member); }, field.value);
    } else if (std::holds_alternative<TensorView*>(field.value)) {
      lack(field.name);
    }
  }

  void fill(const char* name, std::optional<TensorView>& tensor) {
    tensor = call_.optional_tensor(name);
    group_is_given_ = group_is_given_ || tensor;
  }
  void fill(const char* name, TensorView& tensor) {
    std::optional<TensorView> given;
    fill(name, given);
    if (given) {
      tensor = *given;
    } else {
      lack(name);
    }
  }
  template <class T>
  void fill(const char* /*name*/, T& value) {
    value = call_.value<T>();
  }
  template <class T>
  void fill(const char* /*name*/, std::optional<T>& value) {
    value = call_.optional_value<T>();
  }

  void lack(const char* name) {
    if (!in_group_) throw TypeError(std::string(name) + " is None; it must be a tensor");
    if (missing_ == nullptr) missing_ = name;
  }

  void begin_group() override {
    in_group_ = true;
    group_is_given_ = false;
    missing_ = nullptr;
  }
  bool end_group(const char* requirement) override {
    in_group_ = false;
    if (group_is_given_ && missing_ != nullptr)
      throw ValueError(std::string(missing_) + " is None; " + requirement);
    return group_is_given_;
  }

  Call call_;
  int last_;
  const std::vector<Place>& places_;
  std::size_t next_ = 0;
  bool in_group_ = false;
  bool group_is_given_ = false;
  const char* missing_ = nullptr;
};

ffi::Any list_fields(Call& call) {
  Lister lister;
  find_entry(call.value<std::string>())(lister);
  return lister.rows;
}

/// Returns an operation as a function of the named arguments, in that order, and then the number of threads.
ffi::Any bind_operation(Call& call) {
  const Entry entry = find_entry(call.value<std::string>());
  std::vector<std::string> given;
  for (const ffi::Any& name : call.value<ffi::Array<ffi::Any>>()) given.push_back(name.cast<std::string>());
  Lister lister;
  entry(lister);
  std::vector<Place> places;
  for (const char* name : lister.names) {
    const auto found = std::ranges::find(given, name);
    places.push_back({name, std::nullopt});
    if (found != given.end()) places.back().position = static_cast<int>(found - given.begin());
  }
  return ffi::Function::FromPacked([entry, places](ffi::PackedArgs arguments, ffi::Any* /*result*/) {
    try {
      Reader reader(arguments, places);
      entry(reader);
    } catch (...) {
      rethrow_for_python();
    }
  });
}

}  // namespace

FOVEAL_EXPORT(fields, list_fields)
FOVEAL_EXPORT(bind, bind_operation)

}  // namespace foveal::bindings
