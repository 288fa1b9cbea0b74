#include "aclnn.h"

#include <cxxabi.h>

#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <string>

#include "cann.h"
#include "errors.h"

namespace npu {
namespace {

Operator* last_declared = nullptr;

std::string demangled(const char* name) {
  char* text = abi::__cxa_demangle(name, nullptr, nullptr, nullptr);
  std::string result = text;
  std::free(text);
  return result;
}

// The parameter that the operator's limits are checked on.
int leading_parameter(const Prototype& prototype) {
  int index = 0;
  for (Parameter parameter : prototype.parameters) {
    if (is_data(parameter)) return index;
    ++index;
  }
  return -1;
}

std::string describe(const Operator& op) {
  std::string line = std::string(op.name()) + '\t' + demangled(op.prototype.c_type()) + '\t' +
                     std::to_string(leading_parameter(op.prototype)) + '\t' +
                     std::to_string(op.max_rank) + '\t' + std::to_string(op.is_generated) + '\t';
  for (int dtype = 0; dtype < 32; ++dtype) {
    if (op.dtypes & only(dh_dtype(dtype))) line += std::string(facts(dh_dtype(dtype)).name) + ' ';
  }
  return line + '\n';
}

}  // namespace

Operator::Operator(const char* name, const Prototype& prototype, Dtypes dtypes, int max_rank)
    : prototype(prototype), dtypes(dtypes), max_rank(max_rank), previous(last_declared) {
  std::snprintf(name_, sizeof name_, "aclnn%s", name);
}

Operator& Operator::declare(const char* name, const Prototype& prototype, Dtypes dtypes,
                            int max_rank) {
  last_declared = new Operator(name, prototype, dtypes, max_rank);
  return *last_declared;
}

void Operator::limit_all_to(Release release) {
  for (Operator* op = last_declared; op; op = op->previous) {
    for (const auto& [first_release, dtypes] : op->added_dtypes) {
      if (release < first_release) op->dtypes &= ~dtypes;
    }
  }
}

void Operator::resolve() const {
  static std::mutex mutex;
  std::lock_guard lock(mutex);
  if (resolved_) return;
  void* phase_one = find_operator_function((std::string(name_) + "GetWorkspaceSize").c_str());
  void* launch = find_operator_function(name_);
  if (phase_one && launch) functions_ = {phase_one, acl::Symbol{launch}};
  resolved_.store(true, std::memory_order_release);
}

// Loads the runtime in a lib64 folder. Returns null, or why it cannot.
NPU_EXPORT const char* devicehub_npu_load(const char* folder) {
  if (guarded([&] { load_runtime(folder); }) != DH_OK) return message();
  Operator::limit_all_to(cann_release());
  return nullptr;
}

// A line for each declared operator: name, type of phase one, leading parameter, rank, whether it
// is generated, and dtypes.
NPU_EXPORT const char* devicehub_npu_operators() {
  static std::string table;
  table.clear();
  for (const Operator* op = last_declared; op; op = op->previous) table += describe(*op);
  return table.c_str();
}

}  // namespace npu
