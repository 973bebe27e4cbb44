// Package buscerts makes and keeps the certificates of a closed bus.
//
// They are generated where the bus runs, once: a later start, or another node starting at the same
// moment, gets the same ones. Nodes and clients have separate authorities, so a client's certificate
// cannot join the NATS cluster, and both authorities' keys are discarded.
package buscerts

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"fmt"
	"net"
	"time"

	"k8s.io/client-go/util/cert"
	"k8s.io/client-go/util/keyutil"

	"github.com/crdbus/crdbus/internal/bus"
)

const (
	serverAuthority = "ca.crt"
	clientAuthority = "client-ca.crt"
	server          = "server"

	lifetime  = 10 * 365 * 24 * time.Hour
	clockSkew = time.Hour
)

// Set holds PEM files by name: ca.crt, client-ca.crt, and NAME.crt and NAME.key for "server" and
// for each role.
type Set map[string][]byte

// Generate makes a new set, whose server certificate covers loopback and hosts.
func Generate(hosts []string) (Set, error) {
	set := Set{}
	servers, err := set.addAuthority(serverAuthority, "crdbus nodes")
	if err != nil {
		return nil, err
	}
	node := &x509.Certificate{
		Subject:     pkix.Name{CommonName: "crdbus-nats"},
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth},
	}
	for _, host := range append([]string{"localhost", "127.0.0.1", "::1"}, hosts...) {
		if address := net.ParseIP(host); address != nil {
			node.IPAddresses = append(node.IPAddresses, address)
		} else {
			node.DNSNames = append(node.DNSNames, host)
		}
	}
	if err := set.addPair(server, node, servers); err != nil {
		return nil, err
	}

	clients, err := set.addAuthority(clientAuthority, "crdbus clients")
	if err != nil {
		return nil, err
	}
	for role := range bus.RolePermissions() {
		client := &x509.Certificate{
			Subject:     pkix.Name{CommonName: bus.UserName(role)},
			DNSNames:    []string{bus.UserName(role)},
			ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth},
		}
		if err := set.addPair(role, client, clients); err != nil {
			return nil, err
		}
	}
	return set, nil
}

// ServerTLS returns a node's settings towards clients, and towards the other nodes.
func (s Set) ServerTLS() (clients, routes *tls.Config, err error) {
	pair, err := tls.X509KeyPair(s[server+".crt"], s[server+".key"])
	if err != nil {
		return nil, nil, fmt.Errorf("server.crt and server.key: %w", err)
	}
	trusting := func(authority string) (*tls.Config, error) {
		pool, err := cert.NewPoolFromBytes(s[authority])
		if err != nil {
			return nil, fmt.Errorf("%s: %w", authority, err)
		}
		return &tls.Config{
			MinVersion: tls.VersionTLS12, Certificates: []tls.Certificate{pair},
			ClientAuth: tls.RequireAndVerifyClientCert, ClientCAs: pool, RootCAs: pool,
		}, nil
	}
	if clients, err = trusting(clientAuthority); err != nil {
		return nil, nil, err
	}
	routes, err = trusting(serverAuthority)
	return clients, routes, err
}

// Client returns one role's files, named as in a Kubernetes TLS Secret.
func (s Set) Client(role string) (map[string][]byte, error) {
	if len(s[role+".crt"]) == 0 || len(s[role+".key"]) == 0 {
		return nil, fmt.Errorf("there is no certificate for the role %q: use watcher, dispatcher, worker, observer or reader", role)
	}
	return map[string][]byte{"ca.crt": s[serverAuthority], "tls.crt": s[role+".crt"], "tls.key": s[role+".key"]}, nil
}

type signer struct {
	certificate *x509.Certificate
	key         *ecdsa.PrivateKey
}

func (s Set) addAuthority(file, name string) (*signer, error) {
	return s.addCertificate(file, &x509.Certificate{
		Subject: pkix.Name{CommonName: name}, IsCA: true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign,
	}, nil)
}

func (s Set) addPair(name string, template *x509.Certificate, authority *signer) error {
	template.KeyUsage = x509.KeyUsageDigitalSignature
	pair, err := s.addCertificate(name+".crt", template, authority)
	if err != nil {
		return err
	}
	s[name+".key"], err = keyutil.MarshalPrivateKeyToPEM(pair.key)
	return err
}

// addCertificate signs template with authority, or with its own new key if that is nil.
func (s Set) addCertificate(file string, template *x509.Certificate, authority *signer) (*signer, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	if authority == nil {
		authority = &signer{template, key}
	}
	template.NotBefore, template.NotAfter = time.Now().Add(-clockSkew), time.Now().Add(lifetime)
	der, err := x509.CreateCertificate(rand.Reader, template, authority.certificate, key.Public(), authority.key)
	if err != nil {
		return nil, fmt.Errorf("make %s: %w", file, err)
	}
	certificate, err := x509.ParseCertificate(der)
	if err != nil {
		return nil, err
	}
	s[file], err = cert.EncodeCertificates(certificate)
	return &signer{certificate, key}, err
}
