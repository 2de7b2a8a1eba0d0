#include "server/guard/tls_settings.h"

#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/ssl.h>

#include <vector>

#include "base/check.h"
#include "server/guard/digest.h"

namespace nibble {
namespace {

using Certificates = std::vector<std::shared_ptr<X509>>;

std::shared_ptr<BIO> Reader(const std::string& text) {
  return {BIO_new_mem_buf(text.data(), static_cast<int>(text.size())), BIO_free};
}

// Replaces OpenSSL's password callback, which would prompt at the terminal.
int NoPassword(char*, int, int, void*) { return -1; }

absl::Status OpenSslError(const char* flag, const char* fault) {
  const char* reason = ERR_reason_error_string(ERR_peek_last_error());
  ERR_clear_error();
  return Invalid(flag, " ", fault, reason ? absl::StrCat(" (", reason, ")") : "");
}

absl::StatusOr<Certificates> ReadCertificates(const char* flag, const std::string& text) {
  Certificates certificates;
  const std::shared_ptr<BIO> reader = Reader(text);
  while (X509* next = PEM_read_bio_X509(reader.get(), nullptr, NoPassword, nullptr)) {
    certificates.emplace_back(next, X509_free);
  }
  if (certificates.empty() || ERR_GET_REASON(ERR_peek_last_error()) != PEM_R_NO_START_LINE) {
    return OpenSslError(flag, "must hold certificates in PEM");
  }
  ERR_clear_error();
  return certificates;
}

absl::Status SetIdentity(SSL_CTX* context, const TlsTexts& texts) {
  ASSIGN_OR_RETURN(const Certificates chain, ReadCertificates("--tls-cert", texts.certificates));
  if (X509_cmp_current_time(X509_get0_notAfter(chain.front().get())) < 0) {
    return Invalid("--tls-cert has expired");
  }
  for (const auto& certificate : chain) {
    const bool taken = certificate == chain.front()
                           ? SSL_CTX_use_certificate(context, certificate.get()) == 1
                           : SSL_CTX_add1_chain_cert(context, certificate.get()) == 1;
    if (!taken) return OpenSslError("--tls-cert", "cannot be used");
  }
  const std::shared_ptr<EVP_PKEY> key(
      PEM_read_bio_PrivateKey(Reader(texts.key).get(), nullptr, NoPassword, nullptr),
      EVP_PKEY_free);
  if (!key) return OpenSslError("--tls-key", "must hold a private key in PEM, without a password");
  if (SSL_CTX_use_PrivateKey(context, key.get()) != 1 || SSL_CTX_check_private_key(context) != 1) {
    return OpenSslError("--tls-key", "is not the key of the first certificate in --tls-cert");
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::shared_ptr<SSL_CTX>> MakeTlsContext(const TlsTexts& texts) {
  const std::shared_ptr<SSL_CTX> context(SSL_CTX_new(TLS_server_method()), SSL_CTX_free);
  SSL_CTX_set_min_proto_version(context.get(), TLS1_2_VERSION);
  SSL_CTX_set_options(context.get(), SSL_OP_NO_RENEGOTIATION);
  // Without a session id context, OpenSSL fails a verified client that resumes its session.
  constexpr unsigned char kSessionContext[] = "nibble";
  SSL_CTX_set_session_id_context(context.get(), kSessionContext, sizeof kSessionContext);
  RETURN_IF_ERROR(SetIdentity(context.get(), texts));
  if (!texts.client_authorities) return context;

  ASSIGN_OR_RETURN(const Certificates authorities,
                   ReadCertificates("--tls-client-ca", *texts.client_authorities));
  for (const auto& authority : authorities) {
    X509_STORE_add_cert(SSL_CTX_get_cert_store(context.get()), authority.get());
    SSL_CTX_add_client_CA(context.get(), authority.get());
  }
  // As for gRPC, an intermediate authority is trusted without its root.
  X509_STORE_set_flags(SSL_CTX_get_cert_store(context.get()), X509_V_FLAG_PARTIAL_CHAIN);
  SSL_CTX_set_verify(context.get(), SSL_VERIFY_PEER, nullptr);
  return context;
}

std::optional<ClientCertificate> PeerCertificate(const SSL& connection) {
  const X509* certificate = SSL_get0_peer_certificate(&connection);
  if (certificate == nullptr) return std::nullopt;
  char name[256] = "";
  X509_NAME_get_text_by_NID(X509_get_subject_name(certificate), NID_commonName, name, sizeof name);
  // The digest is of the PEM text because gRPC offers a peer's certificate in that form alone.
  const std::shared_ptr<BIO> writer(BIO_new(BIO_s_mem()), BIO_free);
  NIBBLE_CHECK(writer && PEM_write_bio_X509(writer.get(), certificate) == 1);
  char* pem = nullptr;
  const size_t bytes = BIO_get_mem_data(writer.get(), &pem);
  return ClientCertificate{.common_name = name, .digest = HexDigest({pem, bytes})};
}

}  // namespace nibble
