# Set your image names below, and then run:  kubectl apply -k deploy/kubernetes
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [workers.yaml, router.yaml]
images:
  - {name: caravan, newName: registry.example.com/caravan, newTag: 0.1.0}
  - {name: caravan-router, newName: registry.example.com/caravan-router, newTag: 0.1.0}
