package api

import metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

// Hooks are a controller's webhooks. preUpdateChild and postUpdateChild are never called.
type Hooks struct {
	Sync      *Hook `json:"sync"`
	Finalize  *Hook `json:"finalize"`
	Customize *Hook `json:"customize"`
}

// Version is the version of a hook's messages. The empty one is V1.
type Version string

// The message versions.
const (
	V1 Version = "v1"
	V2 Version = "v2"
)

// Hook is one webhook and the version of its messages.
type Hook struct {
	Version Version  `json:"version"`
	Webhook *Webhook `json:"webhook"`
}

// Defined reports whether there is a webhook to call. A nil hook has none.
func (h *Hook) Defined() bool { return h != nil && h.Webhook != nil }

// Webhook says where and how a hook is called.
type Webhook struct {
	URL                    string          `json:"url"`
	Service                *Service        `json:"service"`
	Path                   *string         `json:"path"`
	Timeout                metav1.Duration `json:"timeout"`
	ETag                   ETag            `json:"etag"`
	ResponseUnMarshallMode string          `json:"responseUnMarshallMode"`
	Credentials            `json:",inline"`
}

// Service locates a webhook in the cluster.
type Service struct {
	Name      string `json:"name"`
	Namespace string `json:"namespace"`
	Port      int32  `json:"port"`
	Protocol  string `json:"protocol"`
}

// ETag turns on conditional requests.
type ETag struct {
	Enabled             bool  `json:"enabled"`
	CacheTimeoutSeconds int32 `json:"cacheTimeoutSeconds"`
}

// EndpointConfig gives credentials to the webhooks on a host that have none of their own.
type EndpointConfig struct {
	Host        string `json:"host"`
	Credentials `json:",inline"`
}

// Credentials authenticate a webhook and its caller to each other.
type Credentials struct {
	CABundle      *CABundle      `json:"caBundle"`
	ClientTLS     *ClientTLS     `json:"clientTLS"`
	Authorization *Authorization `json:"authorization"`
	BasicAuth     *BasicAuth     `json:"basicAuth"`
}

// Reference names a Secret or ConfigMap and, where the field has one, a key in it.
type Reference struct {
	Name      string `json:"name"`
	Namespace string `json:"namespace"`
	Key       string `json:"key"`
}

// CABundle holds exactly one source of PEM certificates.
type CABundle struct {
	Inline       *string    `json:"inline"`
	SecretRef    *Reference `json:"secretRef"`
	ConfigMapRef *Reference `json:"configMapRef"`
}

// ClientTLS is a client certificate.
type ClientTLS struct {
	SecretRef     Reference `json:"secretRef"`
	CertKey       string    `json:"certKey"`
	PrivateKeyKey string    `json:"privateKeyKey"`
}

// Authorization is a token for the Authorization header.
type Authorization struct {
	Type      string    `json:"type"`
	SecretRef Reference `json:"secretRef"`
}

// BasicAuth is a user name and password.
type BasicAuth struct {
	SecretRef   Reference `json:"secretRef"`
	UsernameKey string    `json:"usernameKey"`
	PasswordKey string    `json:"passwordKey"`
}
