package sharedcrd_test

import (
	"context"
	"fmt"
	"log"
	"os"
	"strings"

	"sigs.k8s.io/controller-runtime/pkg/client/config"

	"github.com/crdbus/crdbus/workers/sharedcrd"
)

// An operator installs the CRDs that it shares as it starts.
func ExampleClient_Install() {
	file, err := os.Open("crds.yaml")
	if err != nil {
		log.Fatal(err)
	}
	crds, err := sharedcrd.Parse(file.Name(), file)
	if err != nil {
		log.Fatal(err)
	}
	shared, err := sharedcrd.New(config.GetConfigOrDie())
	if err != nil {
		log.Fatal(err)
	}
	results, err := shared.Install(context.Background(), sharedcrd.Owner{Name: "ack-system/s3", Release: "1.4.0"}, crds...)
	if err != nil {
		log.Fatal(err)
	}
	for _, result := range results {
		fmt.Println(result)
		for _, warning := range result.Warnings {
			fmt.Println("warning:", warning)
		}
	}
}

func ExampleParse() {
	_, err := sharedcrd.Parse("crds.yaml", strings.NewReader(`# Widgets
apiVersion: apiextensions.k8s.io/v1
metadata:
  name: widgets.example.com
`))
	fmt.Println(err)
	// Output: crds.yaml:2: the object has no kind
}
