//go:build !race

package main

import (
	"crypto/rand"
	"errors"
	"io/fs"
	"net"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
	"k8s.io/client-go/util/cert"
	"k8s.io/client-go/util/keyutil"
)

const (
	kubeconfigFile  = "kubeconfig"
	servingCertFile = "serving.crt"
	servingKeyFile  = "serving.key"
	signingKeyFile  = "service-accounts.key"
	tokensFile      = "tokens.csv"
)

// writeCredentials keeps what an earlier run left, so that clients carry on across a restart.
func writeCredentials(s settings) error {
	if _, _, err := keyutil.LoadOrGenerateKeyFile(s.path(signingKeyFile)); err != nil {
		return err
	}
	token, err := adminToken(s.path(tokensFile))
	if err != nil {
		return err
	}
	host := s.bindAddress.String()
	if s.bindAddress.IsUnspecified() {
		host = "127.0.0.1"
	}
	chain, err := servingCert(s, append([]string{host, "localhost"}, s.certNames...))
	if err != nil {
		return err
	}

	const name = "devcluster"
	return clientcmd.WriteToFile(clientcmdapi.Config{
		Clusters: map[string]*clientcmdapi.Cluster{name: {
			Server:                   "https://" + net.JoinHostPort(host, strconv.Itoa(s.port)),
			CertificateAuthorityData: chain,
		}},
		AuthInfos:      map[string]*clientcmdapi.AuthInfo{name: {Token: token}},
		Contexts:       map[string]*clientcmdapi.Context{name: {Cluster: name, AuthInfo: name}},
		CurrentContext: name,
	}, s.path(kubeconfigFile))
}

func adminToken(path string) (string, error) {
	line, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		line = []byte(rand.Text() + ",admin,admin,system:masters\n")
		err = os.WriteFile(path, line, 0o600)
	}
	token, _, _ := strings.Cut(string(line), ",")
	return token, err
}

// servingCert returns a certificate for names, followed by its authority's.
func servingCert(s settings, names []string) ([]byte, error) {
	if old, err := cert.CertsFromFile(s.path(servingCertFile)); err == nil && time.Now().Before(old[0].NotAfter) {
		if !slices.ContainsFunc(names, func(name string) bool { return old[0].VerifyHostname(name) != nil }) {
			return cert.EncodeCertificates(old...)
		}
	}

	var addresses []net.IP
	var hosts []string
	for _, name := range names[1:] {
		if address := net.ParseIP(name); address != nil {
			addresses = append(addresses, address)
		} else {
			hosts = append(hosts, name)
		}
	}
	chain, key, err := cert.GenerateSelfSignedCertKey(names[0], addresses, hosts)
	if err != nil {
		return nil, err
	}
	if err := keyutil.WriteKey(s.path(servingKeyFile), key); err != nil {
		return nil, err
	}
	return chain, cert.WriteCert(s.path(servingCertFile), chain)
}
