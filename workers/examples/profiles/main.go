// Command profiles is the sync hook of a controller in the style of Kubeflow's profile controller:
// it equips each labelled Namespace for running pipelines. It knows nothing of crdbus, and could be
// written in any language. controller.yaml registers it.
package main

import (
	"crypto/rand"
	"encoding/base64"
	"encoding/json"
	"flag"
	"log"
	"net"
	"net/http"
	"time"
)

type object = map[string]any

// request is the part of a sync request that this hook reads.
type request struct {
	Parent struct {
		Metadata struct {
			Name string `json:"name"`
		} `json:"metadata"`
	} `json:"parent"`
	Children struct {
		Secrets map[string]struct {
			Data map[string]string `json:"data"`
		} `json:"Secret.v1"`
	} `json:"children"`
}

func main() {
	listen := flag.String("listen", "127.0.0.1:8080", "address to serve /sync on")
	flag.Parse()
	http.HandleFunc("POST /sync", serveSync)
	listener, err := net.Listen("tcp", *listen)
	if err != nil {
		log.Fatal(err)
	}
	log.Printf("listening on %s", listener.Addr())
	log.Fatal((&http.Server{ReadHeaderTimeout: 10 * time.Second}).Serve(listener))
}

func serveSync(w http.ResponseWriter, r *http.Request) {
	var observed request
	if err := json.NewDecoder(r.Body).Decode(&observed); err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	namespace := observed.Parent.Metadata.Name
	log.Printf("sync %q", namespace)
	// The hook keeps no state: it makes a key once, and from then on repeats the one it is shown.
	key, made := observed.Children.Secrets[namespace+"/artifact-store"].Data["key"]
	if !made {
		key = base64.StdEncoding.EncodeToString([]byte(rand.Text()))
	}
	if err := json.NewEncoder(w).Encode(object{"children": children(namespace, key)}); err != nil {
		log.Print(err)
	}
}

func children(namespace, key string) []object {
	child := func(apiVersion, kind, name, field string, content object) object {
		return object{"apiVersion": apiVersion, "kind": kind, "metadata": object{"namespace": namespace, "name": name}, field: content}
	}
	app := object{"app": "artifact-viewer"}
	return []object{
		child("v1", "Secret", "artifact-store", "data", object{"key": key}),
		child("v1", "ConfigMap", "pipeline-defaults", "data", object{"pipelineRoot": "s3://artifacts/" + namespace}),
		child("v1", "Service", "artifact-viewer", "spec", object{"selector": app, "ports": []object{{"port": 80}}}),
		child("apps/v1", "Deployment", "artifact-viewer", "spec", object{
			"selector": object{"matchLabels": app},
			"template": object{
				"metadata": object{"labels": app},
				"spec": object{"containers": []object{{
					"name":      "viewer",
					"image":     "nginx",
					"resources": object{"requests": object{"cpu": "0.1"}},
				}}},
			},
		}),
		child("kubeflow.org/v1alpha1", "PodDefault", "access-pipelines", "spec", object{
			"desc":     "Allow access to pipelines",
			"selector": object{"matchLabels": object{"access-pipelines": "true"}},
		}),
	}
}
