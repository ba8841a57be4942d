// The layout of a message's body in Python, and a fast way to it for plain values.
//
// A body is a bare pickle, or else a mark, the size of an Index, the Index, the bytes of its small
// arrays, a pickle, and its large buffers, each at an aligned offset. The pickle refers to the
// arrays and buffers as out-of-band data, in the order of the Index.

#include <algorithm>
#include <span>

#include "bindings/bodies.hpp"
#include "net/codec.hpp"

namespace roost::bindings {
namespace {

// After the second, the pickle names no class or function.
constexpr char general_mark = 'R';
constexpr char plain_mark = 'P';
constexpr std::size_t buffer_alignment = 64;
constexpr std::size_t index_start = 1 + sizeof(std::uint32_t);

struct Index {
  struct Part {
    std::string form;  // It is empty for a large buffer.
    std::uint64_t size = 0;
  };
  std::uint64_t pickle_size = 0;
  std::vector<Part> parts;
};

struct Array {
  nb::object form;
  nb::object value;
};

std::size_t aligned(std::size_t offset) {
  return (offset + buffer_alignment - 1) / buffer_alignment * buffer_alignment;
}

// An array exports a buffer, and a tensor does not.
std::span<char> memory_of(nb::handle array) {
  if (PyObject_CheckBuffer(array.ptr()) != 0) {
    const std::string_view chars = View(array).chars();
    return {const_cast<char*>(chars.data()), chars.size()};
  }
  static const nb::handle data_ptr = PyUnicode_InternFromString("data_ptr");
  static const nb::handle nbytes = PyUnicode_InternFromString("nbytes");
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return {reinterpret_cast<char*>(nb::cast<std::uintptr_t>(array.attr(data_ptr)())),
          nb::cast<std::size_t>(array.attr(nbytes))};
}

// Returns the body up to its pickle, followed by `rest`.
nb::bytes opening(char mark, const std::vector<Array>& parts, std::size_t pickle_size,
                  std::string_view rest) {
  Index index{pickle_size};
  std::vector<std::string_view> pieces{{&mark, 1}, {}};
  for (const auto& [form, value] : parts) {
    const std::span<char> memory = memory_of(value);
    index.parts.push_back({form.is_none() ? "" : std::string(View(form).chars()), memory.size()});
    if (!form.is_none()) pieces.emplace_back(memory.data(), memory.size());
  }
  const std::string encoded = net::encode(net::encode(index));
  pieces[1] = encoded;
  pieces.push_back(rest);
  std::size_t size = 0;
  for (const std::string_view piece : pieces) size += piece.size();
  const nb::bytes body(static_cast<const char*>(nullptr), size);
  char* end = PyBytes_AS_STRING(body.ptr());
  for (const std::string_view piece : pieces) end += piece.copy(end, piece.size());
  return body;
}

// Goes through a value of the built-in types, and puts a placeholder where it has a small array.
class Walk {
 public:
  Walk(nb::handle form_of, nb::handle placeholder) : form_of_(form_of), placeholder_(placeholder) {}

  // Returns the value itself if it has no array, and nothing if it is not plain.
  nb::object visit(nb::handle value, int depth = 0) {  // NOLINT(misc-no-recursion)
    PyObject* const object = value.ptr();
    const bool is_text = PyUnicode_CheckExact(object) || PyBytes_CheckExact(object);
    if (!spend(is_text ? nb::len(value) : 0) || depth > max_depth) return {};
    if (is_text || object == Py_None || PyBool_Check(object) || PyLong_CheckExact(object) ||
        PyFloat_CheckExact(object)) {
      return nb::borrow(value);
    }
    if (PyTuple_CheckExact(object) || PyList_CheckExact(object)) return sequence(value, depth);
    if (PyDict_CheckExact(object)) return dict(value, depth);
    nb::object form = form_of_(value);
    if (form.is_none()) return {};
    array_bytes_ += memory_of(value).size();
    if (array_bytes_ > max_array_bytes) return {};
    arrays_.push_back({std::move(form), nb::borrow(value)});
    replaced_.push_back(object);
    return nb::borrow(placeholder_);
  }

  // What has been replaced twice would arrive as two objects.
  bool has_lost_identity() {
    std::ranges::sort(replaced_);
    return std::ranges::adjacent_find(replaced_) != replaced_.end();
  }
  const std::vector<Array>& arrays() const { return arrays_; }

 private:
  static constexpr int max_depth = 32;
  static constexpr std::size_t max_array_bytes = std::size_t{16} << 20;

  // Beyond this budget, the general way copies less.
  bool spend(std::size_t size) {
    constexpr std::size_t for_each_value = 16;
    return (spent_ += for_each_value + size) <= std::size_t{256} << 10;
  }

  nb::object sequence(nb::handle value, int depth) {  // NOLINT(misc-no-recursion)
    nb::object copy;
    for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(value.ptr()); ++i) {
      const nb::object item = nb::borrow(PySequence_Fast_GET_ITEM(value.ptr(), i));
      const nb::object visited = visit(item, depth + 1);
      if (!visited.is_valid()) return {};
      if (visited.is(item)) continue;
      if (!copy.is_valid()) copy = nb::steal(PySequence_List(value.ptr()));
      copy[i] = visited;
    }
    if (!copy.is_valid()) return nb::borrow(value);
    replaced_.push_back(value.ptr());
    return PyTuple_CheckExact(value.ptr()) ? nb::tuple(copy) : copy;
  }

  nb::object dict(nb::handle value, int depth) {  // NOLINT(misc-no-recursion)
    nb::object copy;
    PyObject* key = nullptr;
    PyObject* item = nullptr;
    for (Py_ssize_t position = 0; PyDict_Next(value.ptr(), &position, &key, &item) != 0;) {
      const std::pair held(nb::borrow(key), nb::borrow(item));
      if (!visit(held.first, depth + 1).is(held.first)) return {};
      const nb::object visited = visit(held.second, depth + 1);
      if (!visited.is_valid()) return {};
      if (visited.is(held.second)) continue;
      if (!copy.is_valid()) copy = nb::steal(PyDict_Copy(value.ptr()));
      copy[held.first] = visited;
    }
    if (!copy.is_valid()) return nb::borrow(value);
    replaced_.push_back(value.ptr());
    return copy;
  }

  nb::handle form_of_;
  nb::handle placeholder_;
  std::size_t array_bytes_ = 0;
  std::size_t spent_ = 0;
  std::vector<Array> arrays_;
  std::vector<PyObject*> replaced_;
};

nb::object pack_plain(nb::handle value, nb::handle form_of, nb::handle placeholder,
                      nb::handle dumps) {
  Walk walk(form_of, placeholder);
  const nb::object plain = walk.visit(value);
  if (!plain.is_valid() || walk.has_lost_identity()) return nb::none();
  nb::object pickle = dumps(plain);
  if (walk.arrays().empty()) return pickle;
  return opening(plain_mark, walk.arrays(), nb::len(pickle), View(pickle).chars());
}

nb::list pack_parts(const nb::list& pickle, const nb::list& parts) {
  std::vector<Array> arrays;
  for (const nb::handle part : parts) arrays.push_back({part[0], part[1]});
  std::size_t pickle_size = 0;
  for (const nb::handle piece : pickle) pickle_size += View(piece).chars().size();
  nb::list pieces;
  pieces.append(opening(general_mark, arrays, pickle_size, {}));
  pieces.extend(pickle);
  std::size_t offset = nb::len(nb::handle(pieces[0])) + pickle_size;
  for (const auto& [form, value] : arrays) {
    if (!form.is_none()) continue;
    pieces.append(to_python(std::string(aligned(offset) - offset, 0)));
    pieces.append(value);
    offset = aligned(offset) + View(value).chars().size();
  }
  return pieces;
}

nb::tuple unpack_parts(nb::object body, nb::handle maker_of) {
  const View view(body);
  const std::string_view chars = view.chars();
  std::size_t offset = 1;
  const auto take = [&](std::size_t size) {
    if (offset > chars.size() || size > chars.size() - offset) {
      throw Error(Fault::protocol, "received a malformed message");
    }
    return chars.substr(std::exchange(offset, offset + size), size);
  };
  const auto index = net::decode<Index>(take(net::decode<std::uint32_t>(take(index_start - 1))));
  nb::list parts;
  for (const auto& [form, size] : index.parts) {
    parts.append(form.empty() ? nb::none() : maker_of(to_python(form))());
    if (form.empty()) continue;
    const std::span<char> memory = memory_of(parts[parts.size() - 1]);
    if (memory.size() != size) throw Error(Fault::protocol, "received a malformed array");
    take(size).copy(memory.data(), size);
  }
  const auto slice = [&](std::size_t size) -> nb::object {
    take(size);
    return body[nb::slice(offset - size, offset)];
  };
  const nb::object pickle = slice(index.pickle_size);
  for (std::size_t place = 0; place < index.parts.size(); ++place) {
    if (!index.parts[place].form.empty()) continue;
    // Arrays use this memory in place, so it must be writable.
    if (PyBytes_Check(body.ptr())) {
      body = nb::steal(PyMemoryView_FromObject(nb::bytearray(body).ptr()));
    }
    offset = aligned(offset);
    parts[place] = slice(index.parts[place].size);
  }
  return nb::make_tuple(pickle, parts);
}

}  // namespace

void bind_packing(nb::module_& module) {
  module.attr("GENERAL_MARK") = static_cast<int>(general_mark);
  module.attr("PLAIN_MARK") = static_cast<int>(plain_mark);
  module.def("pack_plain", &pack_plain, nb::arg().none(), nb::arg(), nb::arg(), nb::arg(),
             nb::sig("def pack_plain(value: object, form_of: object, placeholder: object, "
                     "dumps: object, /) -> bytes | None"));
  module.def("pack_parts", &pack_parts,
             nb::sig("def pack_parts(pickle: list[typing.Any], parts: list[tuple[bytes | None, "
                     "object]], /) -> list[typing.Any]"));
  module.def("unpack_parts", &unpack_parts,
             nb::sig("def unpack_parts(body: object, maker_of: object, /) -> "
                     "tuple[bytes | memoryview, list[typing.Any]]"));
}

}  // namespace roost::bindings
