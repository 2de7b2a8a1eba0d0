#include "server/rpc/reflection_service.h"

#include <google/protobuf/descriptor.h>
#include <google/protobuf/descriptor.pb.h>

#include <algorithm>
#include <utility>

#include "grpc/reflection/v1/reflection.grpc.pb.h"
#include "grpc/reflection/v1alpha/reflection.grpc.pb.h"

namespace nibble {
namespace {

namespace protobuf = google::protobuf;
using Request = grpc::reflection::v1::ServerReflectionRequest;
using Response = grpc::reflection::v1::ServerReflectionResponse;

Response Error(grpc::StatusCode code, const char* message) {
  Response response;
  response.mutable_error_response()->set_error_code(code);
  response.mutable_error_response()->set_error_message(message);
  return response;
}

// The file, and each that it imports at any depth.
Response DescribeFile(const protobuf::FileDescriptor* wanted, const char* if_missing) {
  if (wanted == nullptr) return Error(grpc::StatusCode::NOT_FOUND, if_missing);
  Response response;
  std::vector<const protobuf::FileDescriptor*> files = {wanted};
  for (size_t next = 0; next < files.size(); ++next) {
    const protobuf::FileDescriptor& file = *files[next];
    protobuf::FileDescriptorProto description;
    file.CopyTo(&description);
    response.mutable_file_descriptor_response()->add_file_descriptor_proto(
        description.SerializeAsString());
    for (int i = 0; i < file.dependency_count(); ++i) {
      if (std::ranges::count(files, file.dependency(i)) == 0) files.push_back(file.dependency(i));
    }
  }
  return response;
}

Response Answer(const Request& request, const std::vector<std::string>& services) {
  const protobuf::DescriptorPool& pool = *protobuf::DescriptorPool::generated_pool();
  Response response;
  switch (request.message_request_case()) {
    case Request::kFileByFilename:
      return DescribeFile(pool.FindFileByName(request.file_by_filename()), "no such file");
    case Request::kFileContainingSymbol:
      return DescribeFile(pool.FindFileContainingSymbol(request.file_containing_symbol()),
                          "no such symbol");
    case Request::kFileContainingExtension: {
      const auto& wanted = request.file_containing_extension();
      const protobuf::Descriptor* type = pool.FindMessageTypeByName(wanted.containing_type());
      const protobuf::FieldDescriptor* extension =
          type ? pool.FindExtensionByNumber(type, wanted.extension_number()) : nullptr;
      return DescribeFile(extension ? extension->file() : nullptr, "no such extension");
    }
    case Request::kAllExtensionNumbersOfType: {
      const std::string& name = request.all_extension_numbers_of_type();
      const protobuf::Descriptor* type = pool.FindMessageTypeByName(name);
      if (type == nullptr) return Error(grpc::StatusCode::NOT_FOUND, "no such message");
      std::vector<const protobuf::FieldDescriptor*> extensions;
      pool.FindAllExtensions(type, &extensions);
      auto& numbers = *response.mutable_all_extension_numbers_response();
      numbers.set_base_type_name(name);
      for (const auto* extension : extensions) numbers.add_extension_number(extension->number());
      return response;
    }
    case Request::kListServices:
      for (const std::string& name : services) {
        response.mutable_list_services_response()->add_service()->set_name(name);
      }
      return response;
    case Request::MESSAGE_REQUEST_NOT_SET:
      break;
  }
  return Error(grpc::StatusCode::UNIMPLEMENTED, "the request asks for nothing that is known");
}

template <class Version>
class Service final : public Version::Service {
 public:
  explicit Service(std::vector<std::string> services) : services_(std::move(services)) {}

  grpc::Status ServerReflectionInfo(grpc::ServerContext*,
                                    grpc::ServerReaderWriter<Response, Request>* stream) override {
    for (Request request; stream->Read(&request);) {
      Response response = Answer(request, services_);
      response.set_valid_host(request.host());
      response.mutable_original_request()->Swap(&request);
      if (!stream->Write(response)) break;
    }
    return grpc::Status::OK;
  }

 private:
  const std::vector<std::string> services_;
};

}  // namespace

std::vector<std::unique_ptr<grpc::Service>> MakeReflectionServices(
    std::vector<std::string> services) {
  using V1 = grpc::reflection::v1::ServerReflection;
  using V1Alpha = grpc::reflection::v1alpha::ServerReflection;
  services.insert(services.end(), {V1::service_full_name(), V1Alpha::service_full_name()});
  std::vector<std::unique_ptr<grpc::Service>> versions;
  versions.push_back(std::make_unique<Service<V1>>(services));
  versions.push_back(std::make_unique<Service<V1Alpha>>(services));
  return versions;
}

}  // namespace nibble
