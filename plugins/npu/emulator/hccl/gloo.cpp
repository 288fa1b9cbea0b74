#include "hccl/gloo.h"

#include <Python.h>
#include <dlfcn.h>

#include <filesystem>
#include <torch/csrc/distributed/c10d/Backend.hpp>

namespace emulator::hccl {
namespace {

struct WithGil {
  const PyGILState_STATE state = PyGILState_Ensure();
  ~WithGil() { PyGILState_Release(state); }
};

using Object = std::unique_ptr<PyObject, decltype(&Py_DecRef)>;

Object checked(PyObject* result) {
  if (result) return {result, Py_DecRef};
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  PyErr_NormalizeException(&type, &value, &traceback);
  const Object message(PyObject_Str(value), Py_DecRef);
  for (PyObject* part : {type, value, traceback}) Py_DecRef(part);
  throw std::runtime_error(PyUnicode_AsUTF8(message.get()));
}

// A function of rendezvous.py, which lies beside this library.
PyObject* rendezvous(const char* function) {
  static PyObject* names = nullptr;
  if (!names) {
    Dl_info library;
    dladdr(reinterpret_cast<void*>(rendezvous), &library);
    const auto path =
        std::filesystem::canonical(library.dli_fname).replace_filename("hccl_rendezvous.py");
    FILE* file = std::fopen(path.c_str(), "r");
    if (!file) throw std::runtime_error("cannot read " + path.string());
    Object loaded = checked(PyDict_New());
    checked(PyRun_FileEx(file, path.c_str(), Py_file_input, loaded.get(), loaded.get(), 1));
    names = loaded.release();
  }
  return PyDict_GetItemString(names, function);
}

class GlooWire final : public Wire {
 public:
  explicit GlooWire(c10d::Backend* gloo)
      : gloo_(c10::intrusive_ptr<c10d::Backend>::reclaim_copy(gloo)) {}

  void carry(std::span<const Message> messages, std::chrono::milliseconds timeout) override {
    std::vector<c10::intrusive_ptr<c10d::Work>> pending;
    for (const auto& [peer, sent, bytes] : messages) {
      if (bytes.empty()) continue;
      std::vector tensors{at::from_blob(bytes.data(), {std::ssize(bytes)}, at::kByte)};
      pending.push_back(sent ? gloo_->send(tensors, peer, 0) : gloo_->recv(tensors, peer, 0));
    }
    for (const auto& work : pending) work->wait(timeout);
  }

 private:
  c10::intrusive_ptr<c10d::Backend> gloo_;
};

}  // namespace

std::string invite() {
  const WithGil locked;
  return PyUnicode_AsUTF8(checked(PyObject_CallNoArgs(rendezvous("invite"))).get());
}

std::shared_ptr<Wire> join(const std::string& invitation, int rank, int size, int card) {
  const WithGil locked;
  const Object joined = checked(
      PyObject_CallFunction(rendezvous("join"), "siii", invitation.c_str(), rank, size, card));
  void* address = PyLong_AsVoidPtr(PyTuple_GetItem(joined.get(), 0));
  return std::make_shared<GlooWire>(static_cast<c10d::Backend*>(address));
}

}  // namespace emulator::hccl
