package serverside

import (
	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
)

// The names of the CustomResourceDefinition kind.
var (
	CRDKind     = apiextensionsv1.Kind("CustomResourceDefinition")
	CRDResource = apiextensionsv1.SchemeGroupVersion.WithResource("customresourcedefinitions")
)
